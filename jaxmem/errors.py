"""The exception for invalid user input."""


class InputError(ValueError):
    """An input file, a recipe or an argument is invalid. The one-line message names the file, row or key.

    The command line prints it without a traceback and exits with status 2.
    """


def validate_format_version(location: object, version: object, supported: object) -> None:
    """Raise InputError unless the format `version` stored at `location` is the supported one."""
    if version is None:
        raise InputError(f"{location} has no format version, so jaxmem did not write it")
    if version != supported:
        raise InputError(f"{location}: format {version} needs a newer jaxmem; this one reads format {supported}")
