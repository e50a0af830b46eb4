# From the repository root:
#   docker build --platform linux/amd64 -f launch/Dockerfile --build-arg ACCELERATOR=tpu -t IMAGE .

# This base supplies compilers and pip. uv downloads the interpreter that jaxmem runs on.
FROM python:3-trixie AS build
# tpu or cuda. The wheels include libtpu and the CUDA libraries, so the host needs only its driver.
ARG ACCELERATOR=tpu
# The default covers every recipe. `jaxmem extras` prints the list for one command.
ARG EXTRAS=alfworld,gcs,remote
# Empty selects the version in .python-version.
ARG PYTHON=
ENV UV_MANAGED_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1

COPY .python-version pyproject.toml README.md /source/
COPY launch/install.sh /source/launch/
COPY jaxmem /source/jaxmem
RUN case "$ACCELERATOR" in tpu | cuda) ;; *) echo "ACCELERATOR must be tpu or cuda" >&2 && exit 2 ;; esac \
    && bash /source/launch/install.sh /opt/jaxmem "$ACCELERATOR${EXTRAS:+,$EXTRAS}" "$PYTHON"

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libstdc++6 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/jaxmem /opt/jaxmem
ENV PATH=/opt/jaxmem/venv/bin:/opt/jaxmem/tools/bin:$PATH VIRTUAL_ENV=/opt/jaxmem/venv PYTHONUNBUFFERED=1
RUN jaxmem --help >/dev/null

WORKDIR /job
ENTRYPOINT ["jaxmem"]
CMD ["--help"]
