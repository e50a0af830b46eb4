"""Uploads an export to the Hugging Face hub. It contains the bank's texts, so uploads are private by default."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal
from jaxmem.runs.directory import ExportDirectory

# Weights and search data. An earlier export's copies are deleted from the repository.
DATA_FILE_PATTERN = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(index|codebook)\.safetensors"
    r"|bank\.sqlite|(fusion|origin|jaxmem)\.json"
)
# With DATA_FILE_PATTERN, all file names of an export. Other files in its directory are never uploaded.
OTHER_EXPORT_FILE_PATTERN = re.compile(
    r"README\.md|config\.toml|adapter_model\.safetensors"
    r"|(adapter_|generation_|tokenizer_|sentence_bert_)?config\.json|config_sentence_transformers\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|modules)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|sentencepiece\.bpe)\.model|chat_template\.jinja|additional_chat_templates/\w+\.jinja"
    r"|\w+_Pooling/config\.json"
)


def validate_push_target(repo: str, public: bool) -> None:
    """Check the credentials and the repository's visibility, without modifying the hub."""
    if repo.count("/") != 1:
        raise InputError(f"--push {repo}: expected OWNER/NAME")
    with _translate_hub_errors(repo):
        api = HfApi()
        api.whoami()
        if not public and api.repo_exists(repo) and not api.model_info(repo).private:
            raise InputError(f"{repo} is public, and an export contains the bank's texts; add --public to push there")


def push_export(folder: str | Path, repo: str, *, public: bool = False) -> str:
    """Upload an export to the Hugging Face hub in one commit.

    Only the export's files are uploaded. Weights and search data of an earlier export are deleted from the repository.

    Args:
        folder: A directory that `export_run` wrote.
        repo: The repository, as "OWNER/NAME". It is created if it does not exist.
        public: Allow a public repository, and create a new one as public.

    Returns:
        The repository's URL.

    Raises:
        InputError: `folder` is not an intact export, an export without history has been served or edited,
            the repository is public and `public` is False, or the hub rejects the request.
    """
    if not any(Path(folder, name).exists() for name in ("config.json", "adapter_config.json")):
        raise InputError(f"{folder} is not an export: it has no config.json or adapter_config.json")
    export = ExportDirectory(folder)
    export.verify_files(export.path)
    _validate_bank_unused(export)
    validate_push_target(repo, public)
    with _translate_hub_errors(repo):
        api = HfApi()
        url = api.create_repo(repo, private=not public, exist_ok=True)
        files = _list_export_files(Path(folder))
        # An earlier export's weights or index would otherwise be loaded as part of this export.
        data_names = filter(DATA_FILE_PATTERN.fullmatch, api.list_repo_files(repo))
        operations: list[CommitOperation] = [*starmap(CommitOperationAdd, files.items())]
        operations += [CommitOperationDelete(name) for name in data_names if name not in files]
        # upload_folder may create several commits, which would briefly pair a bank with the wrong weights.
        api.create_commit(repo, operations, commit_message="Export from jaxmem")
    return str(url)


def _list_export_files(directory: Path) -> dict[str, Path]:
    """Return the export's files by relative name, including those of its embedder and reranker."""
    files = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        name_in_model = re.sub(r"^(embedder|reranker)/", "", name)
        if DATA_FILE_PATTERN.fullmatch(name_in_model) or OTHER_EXPORT_FILE_PATTERN.fullmatch(name_in_model):
            files[name] = path
    return files


def _validate_bank_unused(export: ExportDirectory) -> None:
    """Reject an export that was served or edited, since its new episodes and history were not meant for upload."""
    if export.bank_path.exists() and not (export.get_stage_results("export") or {}).get("history"):
        with Bank.open(export.bank_path) as bank:
            if bank.edited or Journal(bank).streams():
                raise InputError(f"{export.bank_path} has been used since it was exported; push a new export")


@contextmanager
def _translate_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Errors of huggingface_hub and of its HTTP client have no common base class.
        raise InputError(f"cannot push to {repo}: {' '.join(str(error).split())[:400]}") from error
