"""Where MLflow keeps its runs, and where people find them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from nstar.settings import Settings

DEFAULT_UI_URL = "http://127.0.0.1:5000"


@dataclass(frozen=True, kw_only=True)
class Location:
    folder: Path
    """Holds the embedded database and the artifacts that no server is in charge of."""
    given_uri: str | None
    public_url: str | None

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        return cls(
            folder=settings.home / "mlflow",
            given_uri=settings.mlflow_tracking_uri,
            public_url=settings.mlflow_public_url,
        )

    @property
    def database(self) -> Path:
        return self.folder / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        return self.folder / "artifacts"

    @property
    def uri(self) -> str:
        return self.given_uri or sqlite_uri(self.database)

    @property
    def embedded(self) -> bool:
        return self.given_uri is None

    @property
    def remote(self) -> bool:
        """Whether a server that nstar does not run is in charge of the store."""
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def databricks(self) -> bool:
        return self.uri.startswith("databricks")

    @property
    def shown_uri(self) -> str:
        """The URI without the user name, password or query that it may hold."""
        parts = urlsplit(self.uri)
        if not parts.netloc:
            return self.uri
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def ui_url(self, served_at: str | None) -> str | None:
        """The UI's address for links, given where nstar serves it now, if it does."""
        if self.public_url:
            return self.public_url.rstrip("/")
        if self.remote:
            return self.shown_uri.rstrip("/") if self.uri.startswith("http") else None
        return served_at or DEFAULT_UI_URL


def without_logins(text: str) -> str:
    """The text, with the user name and password left out of each URL in it."""
    return re.sub(r"://[^/\s]*@", "://", text)


def sqlite_uri(path: Path) -> str:
    # SQLAlchemy decodes the path, and ends it at a question mark.
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")
