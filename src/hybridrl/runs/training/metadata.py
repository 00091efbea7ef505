"""The contents of run.json: everything that is needed to set up a run again."""

import os
import platform
import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import hybridrl
from hybridrl.core.credentials import redact
from hybridrl.core.env_arguments import decode_arguments, encode_arguments, find_omitted_arguments
from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces
from hybridrl.data.dynamics.readings import Reading
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.training.plan import EnvInfo, TrainingPlan

type Driver = Literal["simulator", "agent", "logs"]

ROLES = ("reward", "expert", "baseline")
_LIBRARIES = ("numpy", "gymnasium", "jax", "jaxlib", "optax", "sklearn", "ale_py")
_TASK_KEYS = ("horizon", "time_limit", "stack_axes")


@dataclass(frozen=True)
class EnvReference:
    """A run's environment. Every field is None for a run that has never had a simulator.

    Attributes:
        name: The id or `module:factory`. It is displayed and compared, never imported.
        id: The registered Gymnasium id, if it was built from one.
        arguments: The result of `encode_arguments`. None if an earlier release could not store them.
    """

    name: str | None = None
    id: str | None = None
    arguments: dict[str, Any] | None = None

    @classmethod
    def from_factory(cls, env_factory: EnvFactory) -> Self:
        return cls(env_factory.name, *env_factory.serializable_spec)

    def to_json(self) -> dict[str, Any]:
        return {"env": self.name, "env_id": self.id, "env_args": self.arguments}

    def describe_change(self, current: EnvReference) -> str | None:
        """Describe how `current` differs from this environment. A changed credential is no difference."""
        if current.name not in (self.name, self.id):
            return f"the environment is {current.name}, not {self.name}"
        old, new = (encode_arguments(reference.arguments or {}) for reference in (self, current))
        if self.arguments is not None and old != new:
            return f"the environment's arguments are {decode_arguments(new)}, not {decode_arguments(old)}"
        return None


@dataclass
class RunMetadata:
    """The contents of run.json.

    Attributes:
        environment: The environment's name, id and arguments.
        driver: What supplies the transitions: `train` and `resume`, an `Agent`, or `retrain`.
        settings: Every setting, resolved.
        roles: For each of `ROLES`, an absolute path, the name of a function, or None.
        data: The offline dataset's record and return statistics, or None.
        task: The environment's spaces and limits.
        versions: The versions of Python and of the loaded libraries.
        problems: The warnings that were issued before training started.
        setup_steps: The simulator steps that timed the environment and compared it with the dataset.
        retrained: For `retrain`, the source run and the record of the new dataset.
        dynamics: The status of the check before training, or None without a dataset or a simulator.
    """

    environment: EnvReference
    driver: Driver
    settings: dict[str, Any]
    roles: dict[str, str | None]
    data: dict[str, Any] | None
    task: EnvInfo
    versions: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    setup_steps: int = 0
    retrained: dict[str, Any] | None = None
    dynamics: str | None = None

    @classmethod
    def create(
        cls,
        plan: TrainingPlan,
        driver: Driver,
        environment: EnvReference | None = None,
        data: dict[str, Any] | None = None,
        **roles: Any,
    ) -> Self:
        """Describe a new run.

        Args:
            plan: The source of the settings, the task and the dataset's return statistics.
            driver: What supplies the transitions.
            environment: None if there is no simulator.
            data: The offline dataset's record, if it has one.
            **roles: `reward`, `expert` and `baseline`, as the user gave them.
        """
        versions = {"hybridrl": hybridrl.__version__, "python": platform.python_version()}
        versions |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
        if data is not None and plan.offline_data is not None:
            data = data | plan.offline_data.summarize_returns(plan.run.episode_limit)
        names = {role: _get_role_name(roles.get(role)) for role in ROLES}
        return cls(environment or EnvReference(), driver, plan.settings, names, data, plan.task, versions)

    @classmethod
    def read(cls, directory: RunDirectory) -> Self:
        """Read the run.json of a run that can be continued."""
        stored = directory.read_metadata()
        if stored["format_version"] < 2:
            raise InputError(
                f"'{directory.path}' was written by hybridrl 0.1, which kept no checkpoint. Its policy still "
                "works, but to train further, start a new run."
            )
        try:
            settings, task = dict(stored["settings"]), stored["task"]
            return cls(
                environment=EnvReference(stored["env"], stored["env_id"], stored["env_args"]),
                driver=stored["driver"],
                roles={role: settings.pop(role, None) for role in ROLES},
                settings=settings,
                data=stored["data"],
                task=EnvInfo(EnvSpaces.from_json(task), *(task[key] for key in _TASK_KEYS)),
                versions=stored.get("versions", {}),
                problems=list(map(redact, stored.get("problems", ()))),
                setup_steps=stored.get("other_steps", 0),
                retrained=stored.get("retrained"),
                dynamics=stored.get("dynamics"),
            )
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"The run.json in '{directory.path}' is damaged: {cause}.") from error

    def write(self, directory: RunDirectory) -> None:
        directory.write_metadata(self.to_json())

    def to_json(self) -> dict[str, Any]:
        return {
            **self._get_storable_environment(),
            "driver": self.driver,
            "settings": self.settings | self.roles,
            "data": self.data,
            "versions": self.versions,
            "task": self.task.spaces.to_json() | {key: getattr(self.task, key) for key in _TASK_KEYS},
            "problems": self.problems,
            "other_steps": self.setup_steps,
            **({"dynamics": self.dynamics} if self.dynamics else {}),
            **({"retrained": self.retrained} if self.retrained else {}),
        }

    @property
    def readings(self) -> list[Reading]:
        """The transformations that the run applies to its dataset's files."""
        return [Reading(*fields) for fields in (self.data or {}).get("readings", ())]

    @property
    def policy_origin(self) -> dict[str, Any]:
        """The `origin` of this run's `SavedPolicy`."""
        return (
            self._get_storable_environment()
            | {"episode_limit": self.settings["episode_limit"]}
            | ({"max_envs": self.settings["max_envs"]} if self.settings.get("max_envs") else {})
        )

    def resolve_role(self, role: str, given: Any) -> Any:
        """Return `given`, or else the path recorded for `role`. A recorded module is never imported.

        A baseline may be added or replaced when a run is resumed, and its name is then recorded.
        """
        if role == "baseline" and given is not None:
            self.roles[role] = _get_role_name(given)
        recorded = self.roles[role]
        if recorded is None and given is not None:
            raise InputError(f"The run was started without {role} (--{role}), and cannot take one now.")
        if recorded is None or given is not None:
            return given
        if recorded == "random":
            return recorded
        if Path(recorded).is_absolute() and Path(recorded).exists():
            return Path(recorded)
        raise InputError(f"The run used the {role} {recorded}. Name it again with --{role} ({role}=...).")

    def format_resume_command(self, directory: Path) -> str:
        """Return the command that resumes the run, or the Python call if it needs a Python object."""
        names = {
            role: name
            for role, name in self.roles.items()
            if name and name != "random" and not Path(name).is_absolute()
        }
        if self.environment.name is not None and self.environment.name != self.environment.id:
            names["env"] = self.environment.name
        omitted = find_omitted_arguments(self._get_storable_environment()["env_args"] or {})
        if all(":" in name and "<" not in name and "__main__" not in name for name in names.values()):
            flags = [word for role, name in names.items() for word in (f"--{role}", name)]
            flags += [word for name in omitted for word in ("--env-arg", f"{name}=...")]
            return shlex.join(["hybridrl", "resume", str(directory), *flags])
        keywords = [f"{role}=..." for role in names]
        if omitted:
            keywords.append(f"env_args={{{', '.join(f'{name!r}: ...' for name in omitted)}}}")
        return f"hybridrl.resume({str(directory)!r}, {', '.join(keywords)})"

    def _get_storable_environment(self) -> dict[str, Any]:
        """The arguments that an earlier release stored may contain a credential."""
        arguments = self.environment.arguments
        return replace(self.environment, arguments=arguments and encode_arguments(arguments)).to_json()


def _get_role_name(given: Any) -> str | None:
    given = getattr(given, "folder", None) or given  # Of a finished `Run`.
    if isinstance(given, str | os.PathLike):
        return str(Path(given).absolute() if Path(given).exists() else given)
    return None if given is None else getattr(given, "__qualname__", type(given).__name__)
