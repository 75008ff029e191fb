"""Everything that the environment can set, with its default."""

import os
from pathlib import Path
from typing import Literal

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from nstar.errors import InputError

MAX_PRIORITY = 100


class Settings(BaseSettings):
    """Each field is read from ``NSTAR_<FIELD>``, unless it names its own variable."""

    model_config = SettingsConfigDict(
        env_prefix="NSTAR_",
        env_ignore_empty=True,
        frozen=True,
        populate_by_name=True,
        use_attribute_docstrings=True,
    )

    home: Path = Field(default_factory=lambda: Path.home() / ".nstar")
    """Holds all embedded state: the database, MLflow's store, compiled code and logs."""
    url: str | None = None
    """The service that clients talk to. Unset, commands find the one on `NSTAR_HOME`."""
    token: SecretStr | None = None
    """For a client, its user's token. For a service, the operator's: required beyond loopback."""
    database_url: str | None = None
    """A PostgreSQL or SQLite URL. Unset: SQLite in `NSTAR_HOME`."""
    data_dir: Path | None = None
    """The only folder of its machine that a service reads data from. Unset: `NSTAR_HOME/data`."""
    file_cache_dir: Path | None = None
    """Where this machine keeps its copies of sweeps' data files. Unset: `NSTAR_HOME/files`."""
    file_cache_bytes: ByteSize = ByteSize(20 * 2**30)
    """Past this size, the copies there that have gone unused the longest are removed."""
    code_page: Literal["cp1250", "cp1251", "cp1252", "cp932", "gbk", "cp949", "cp950"] | None = None
    """Of tables that are not Unicode, such as `cp1251`. Unset: Western or East Asian, by guess."""
    cache_dir: Path | None = None
    """Where compiled code, measurements and decoded images go. Unset: `NSTAR_HOME/compiled`."""
    plugins: str = ""
    """Modules or files that register models and tasks, separated by commas."""
    allowed_hosts: str = ""
    """Host names that the API answers to besides its own, separated by commas."""
    public_url: str | None = None
    """The API's address as users reach it, for links."""
    mlflow_public_url: str | None = None
    """MLflow's address as users reach it, for links."""
    ray_address: str | None = Field(default=None, validation_alias="RAY_ADDRESS")
    """A Ray cluster to run on, in place of this machine."""
    mlflow_tracking_uri: str | None = Field(default=None, validation_alias="MLFLOW_TRACKING_URI")
    """An MLflow server to use in place of the embedded one."""

    workers: PositiveInt | None = None
    """The most CPU workers. Unset: one for each usable CPU, as far as memory allows."""
    autoscale_step: NonNegativeInt = 32
    """The most CPUs, and the most GPUs, that Ray's autoscaler is asked for at a time."""
    idle_seconds: PositiveFloat = 120
    """How long an idle worker keeps its slot, and `nstar.run` its warm processes."""
    lease_seconds: PositiveFloat = 15
    """How long a job, or the lead among dispatchers, is held without a heartbeat."""
    job_seconds: PositiveFloat = 3600
    """The time limit on one job. The time for which it is suspended does not count."""
    slice_seconds: PositiveFloat = 2
    """How long a job runs before it may be suspended for another sweep; on a GPU, 15 times that."""
    max_attempts: PositiveInt = 3
    """How often a job is tried before its trials count as failed."""
    flush_seconds: PositiveFloat = 120
    """How long `nstar run`, or a script that called `nstar.run`, waits for MLflow at its end."""

    max_priority: NonNegativeInt = MAX_PRIORITY
    """The highest priority that a person can give. Above it, the operator puts a sweep first."""
    max_spec_bytes: ByteSize = ByteSize(2**20)
    """The largest spec."""
    max_nesting: PositiveInt = 32
    """The deepest nesting in a spec."""
    max_arms: PositiveInt = 64
    """The most arms in a sweep."""
    max_seeds: PositiveInt = 1000
    """The most seeds in a cell."""
    max_trials: PositiveInt = 1_000_000
    """The most trials in a sweep."""
    max_table_bytes: ByteSize = ByteSize(200 * 2**20)
    """The largest table."""
    max_file_bytes: ByteSize = ByteSize(2 * 2**30)
    """The largest data file, or folder of them, that a sweep can name or a user can upload."""
    max_trial_memory: ByteSize = ByteSize(8 * 2**30)
    """The most memory that one trial is estimated to need."""
    max_feature_bytes: ByteSize = ByteSize(32 * 2**30)
    """The most disk that the stored features of one sweep's image kernels take."""

    @field_validator("home", "data_dir", "cache_dir", "file_cache_dir")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        # Child processes run with another HOME and working directory.
        return path and path.expanduser().absolute()

    @property
    def bearer(self) -> bytes:
        """The token as a request carries it, or nothing."""
        return os.fsencode(self.token.get_secret_value().strip()) if self.token else b""

    @property
    def data_folder(self) -> Path:
        return self.data_dir or self.home / "data"

    @property
    def file_cache_folder(self) -> Path:
        return self.file_cache_dir or self.home / "files"

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or self.home / "compiled"

    def environment(self) -> dict[str, str]:
        """This process's environment, changed so that a child reads the same settings."""
        variables = plain_environment() | {"PYTHONUNBUFFERED": "1"}
        for name in {"home", *self.model_fields_set}:
            variable = str(Settings.model_fields[name].validation_alias or f"NSTAR_{name.upper()}")
            match getattr(self, name):
                case None:
                    variables.pop(variable, None)
                case SecretStr() as secret:
                    variables[variable] = secret.get_secret_value()
                case value:
                    variables[variable] = str(value)
        return variables


def plain_environment() -> dict[str, str]:
    """This process's, less what would make the same code fail in a child, or give other results."""
    variables = dict(os.environ)
    for name in ("PYTHONOPTIMIZE", "PYTHONINSPECT"):
        variables.pop(name, None)
    filters = variables.pop("PYTHONWARNINGS", "").split(",")
    mild = ",".join(each for each in filters if not each.strip().startswith("e"))  # as in `error`
    return variables | ({"PYTHONWARNINGS": mild} if mild else {})


def load_settings() -> Settings:
    """Read the environment, naming any variable whose value makes no sense."""
    try:
        return Settings()
    except ValidationError as error:
        faults = (f"NSTAR_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise InputError("\n".join(faults)) from None
