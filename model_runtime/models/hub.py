"""Files from the Hugging Face Hub, through its cache."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error
from slotwise_kernels.progress import Progress, no_progress


def cached_snapshot(repository: str, revision: str | None, filename: str) -> Path | None:
    """The cached folder of a repository, if it has `filename`. It never touches the network."""
    found = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
    return Path(found).parents[filename.count("/")] if isinstance(found, str) else None


def cached_folder(repository: str, revision: str | None) -> Path | None:
    """The same, whichever files it has."""
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    except errors.LocalEntryNotFoundError:
        return None


def list_files(repository: str, revision: str | None) -> list[str]:
    with _hub_errors(repository, revision):
        return huggingface_hub.HfApi().list_repo_files(repository, revision=revision)


def is_repository_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def download(
    repository: str, revision: str | None, patterns: Sequence[str], progress: Progress = no_progress
) -> Path:
    """Fetch the files that match `patterns`; returns their folder. Progress is in bytes."""

    class Reporter(tqdm):  # type: ignore[type-arg]
        furthest = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            # The library keeps several bars: of files, of bytes received and of bytes written.
            if self.unit == "B" and self.total and self.n > Reporter.furthest:
                Reporter.furthest = int(min(self.n, self.total))
                progress("downloading", Reporter.furthest, int(self.total))

    with _hub_errors(repository, revision):
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=list(patterns), tqdm_class=Reporter
            )
        )


@contextmanager
def _hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    with as_start_error(f"cannot download {repository}"):
        try:
            yield
        except errors.GatedRepoError as error:
            raise StartError(
                f"{repository} is gated: accept its terms on the Hub, and set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise StartError(f"{repository} has no revision {revision!r}") from error
        except errors.RepositoryNotFoundError as error:
            raise StartError(
                f"{repository} is neither a folder nor a repository on the Hub (a private one needs HF_TOKEN)"
            ) from error
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            why = "HF_HUB_OFFLINE is set" if huggingface_hub.is_offline_mode() else "the Hub did not give it"
            raise StartError(f"{repository} is not a folder, is not in the cache, and {why}") from error
