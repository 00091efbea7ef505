"""Regenerate the parts of the docs that come from the code. Run it after changing a docstring or default.

Those parts are everything below `<!-- generated -->` in a reference page, and the default values in tables of
settings. `<!-- defaults: A, B -->` above such a table names the sources of its default columns.
"""

import annotationlib
import argparse
import functools
import importlib
import inspect
import json
import re
import textwrap
from pathlib import Path

from gymnasium.spaces import Box, Discrete

import hybridrl
from hybridrl import theory
from hybridrl.acting.policies import UniformPolicy
from hybridrl.algorithms.catalogue import LEARNERS, select_learner_factory
from hybridrl.algorithms.exploration.bonus import BonusConfig
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.cli.main import COMMANDS
from hybridrl.core.settings import build_config
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.experiments.catalogue import EXPERIMENTS
from hybridrl.runs.evaluation.evaluator import EvaluationConfig
from hybridrl.runs.training.plan import RunConfig

DOCS = Path(__file__).parents[2] / "docs"
GENERATED = "<!-- generated -->\n"
TABLE = re.compile(r"(<!-- defaults: (.*) -->\n.*\n.*\n)((?:\|.*\n)+)")
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: +.*)?(?:\n|\Z))+)", re.MULTILINE)
_ENTRY = re.compile(r"^([*\w, ]+?)(?: \(.*?\))?:\s(.*(?:\n .*)*)", re.MULTILINE)

_VECTOR, _DISCRETE, _IMAGE = Box(-1, 1, (3,)), Discrete(2), Box(0, 255, (16, 16, 3), "uint8")
_TASKS = {  # What the defaults may depend on. The first that a learner takes is its base case.
    # With no actions given, a task has those of the base case.
    "": ("", _VECTOR, _DISCRETE, None),
    "states": ("With `Discrete` observations", Discrete(4), _DISCRETE, None),
    "continuous": ("With continuous actions", _VECTOR, _VECTOR, None),
    "images": ("With images", _IMAGE, None, None),
    "horizon": ("With a horizon", _VECTOR, _DISCRETE, 10),
}
_PRESETS_OF_VARIANTS = {"deep-hyq": ["guided"]}  # These are separate classes, which nothing lists.


def render_page(page):
    text = TABLE.sub(_fill_table, page.read_text(encoding="utf-8"))
    head, marker, _ = text.partition(GENERATED)
    if not marker:
        return text
    blocks = {"python": _render_python, "commands": _render_commands, "settings": _render_settings}[
        page.stem
    ]()
    return f"{head}{marker}\n" + "\n\n".join(filter(None, blocks)) + "\n"


@functools.cache
def get_defaults():
    """Return the default settings by source: `run`, `bonus`, an experiment, `ALGO` or `ALGO/CASE`."""
    found = {"run": vars(RunConfig()) | vars(EvaluationConfig()), "bonus": vars(BonusConfig())}
    for algo in LEARNERS:
        found |= {f"{algo}/{case}".rstrip("/"): values for case, (_, values) in _get_cases(algo).items()}
    return found | {name: vars(get_experiment_config(name)()) for name in EXPERIMENTS}


def get_experiment_config(name):
    module = importlib.import_module(EXPERIMENTS[name].partition(":")[0])
    return getattr(module, f"{name.title().replace('-', '')}Config")


def build_command_parser(name):
    module = importlib.import_module(f"hybridrl.cli.{name}")
    parser = argparse.ArgumentParser(f"hybridrl {name}", description=module.__doc__, add_help=False)
    module.add_arguments(parser)
    return parser


@functools.cache
def _get_cases(algo):
    """Return a title and the defaults for each type of task that the learner takes and for each preset."""
    cases, base_actions = {}, _DISCRETE
    for case, (title, observations, actions, horizon) in _TASKS.items():
        spaces = describe_spaces(observations, base_actions if actions is None else actions)
        task = TaskSpec(spaces, horizon, time_limit=200, expert=UniformPolicy(spaces.action))
        learner_class = select_learner_factory(algo, task, {})
        try:
            learner_class(task, build_config(learner_class.Config, learner_class.defaults(task)))
        except hybridrl.InputError:
            continue
        if is_base_case := not cases:
            base_actions = actions
        cases["" if is_base_case else case] = title, _get_learner_defaults(algo, task)
        for preset in [*learner_class.presets, *_PRESETS_OF_VARIANTS.get(algo, ())] if is_base_case else ():
            cases[preset] = f"With `preset={preset}`", _get_learner_defaults(algo, task, preset)
    return cases


def _get_learner_defaults(algo, task, preset=None):
    learner_class = select_learner_factory(algo, task, {"preset": preset} if preset else {})
    values = (
        vars(learner_class.Config()) | learner_class.defaults(task) | learner_class.presets.get(preset, {})
    )
    values = {
        key: value for key, value in values.items() if key in vars(learner_class.Config()) | vars(RunConfig())
    }
    is_offline = values.get("offline_share") == 1 and "final_offline_share" not in values
    return {"steps": 0 if is_offline else learner_class.default_steps} | values


def _format_value(value):
    """Format `value` as `--set` accepts it."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple):
        return f"[{','.join(map(_format_value, value))}]"
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def _fill_table(table):
    """A later column is blank where it agrees with the first."""
    sources, rows = [get_defaults()[name] for name in table[2].split(", ")], []
    for row in table[3].splitlines():
        _, names, *cells = row.split("|", 2 + len(sources))
        keys = re.findall(r"`(\w+)`", names)
        if unknown := [name for name in keys if not any(name in source for source in sources)]:
            raise LookupError(f"{table[2]} has no setting {unknown[0]}.")
        first, *others = (
            ", ".join(_format_value(values[key]) for key in keys if key in values) for values in sources
        )
        values = [first, *("" if other == first else other for other in others)]
        rows.append("|".join(["", names, *(f" {value} " if value else " " for value in values), cells[-1]]))
    return table[1] + "".join(f"{row}\n" for row in rows)


def _format_settings(values):
    return ", ".join(f"`{name}={_format_value(value)}`" for name, value in values.items())


def _format_differences(values, earlier, algo=None):
    """Format the settings that differ from those of `algo`, or else of the nearest earlier algorithm."""
    run = get_defaults()["run"]
    effective = values | {key: value for key, value in run.items() if key not in values}
    changes = {
        name: {key: value for key, value in effective.items() if (run | base).get(key, ...) != value}
        for name, base in earlier.items()
        if base.keys() <= effective.keys()
    }
    if algo in changes:
        return _format_settings(changes[algo])
    if not changes:
        return ("only " if algo else "") + _format_settings(values)
    nearest = min(changes, key=lambda name: len(changes[name]))
    return f"{'as' if algo else 'As'} [`{nearest}`](#{nearest}), and {_format_settings(changes[nearest])}"


def _render_settings():
    yield "## Algorithms"
    yield (
        "Each [algorithm's page](../algorithms.md#the-algorithms) says what its settings mean. "
        '"As A, and …" means all of the settings of A, with these added or changed.'
    )
    earlier = {}
    for algo in LEARNERS:
        (_, base_values), *others = _get_cases(algo).values()
        yield from (f"### `{algo}`", _format_differences(base_values, earlier))
        earlier[algo] = base_values
        notes = [
            f"{title}: {_format_differences(values, earlier, algo)}"
            for title, values in others
            if values != base_values
        ]
        task = TaskSpec(describe_spaces(Discrete(4), _DISCRETE), None, 10)
        if issubclass(select_learner_factory(algo, task, {"bonus": 0}).Config, BonusConfig):
            notes.append(
                f"For a [bonus](../algorithms/bonus.md): {_format_settings(get_defaults()['bonus'])}"
            )
        yield "\n".join(f"- {note}" for note in notes)
    yield "## Experiments"
    rows = [f"| `{name}` | {_format_settings(get_defaults()[name])} |" for name in EXPERIMENTS]
    yield "\n".join(["| [Experiment](experiments.md) | Its own settings |", "|---|---|", *rows])


def _render_commands():
    for name in COMMANDS:
        parser, rows = build_command_parser(name), ["| Argument | Meaning |", "|---|---|"]
        for action in parser._actions:
            words = [*action.option_strings, action.metavar, "..." if action.nargs in ("+", "*") else None]
            note = " (required)" if action.required and action.option_strings else ""
            rows.append(
                f"| `{' '.join(filter(None, words))}` | {_escape_markdown(action.help or '')}{note} |"
            )
        yield from (f"## `{name}`", parser.description, "\n".join(rows))


def _render_python():
    for module in (hybridrl, theory):
        yield f"## `{module.__name__}`"
        members = {name: getattr(module, name) for name in module.__all__}
        for name, member in sorted(members.items(), key=lambda item: inspect.isclass(item[1])):
            yield f"### `{name}`"
            yield from (render_class if inspect.isclass(member) else _render_callable)(name, member)


def _render_callable(name, member):
    if not (inspect.isclass(member) and issubclass(member, Exception)):
        yield f"`{_format_signature(name, member)}`"
    text, sections = parse_docstring(member)
    yield _escape_markdown(text)
    yield "\n".join(_render_sections(sections))


def render_class(name, cls):
    yield from _render_callable(name, cls)
    lines = []
    for member_name, member in get_public_members(cls):
        title = _format_signature(member_name, member) if callable(member) else member_name
        text, sections = parse_docstring(member)
        lines.append(f"- `{title}`: {_escape_markdown(' '.join(text.split()))}" if text else f"- `{title}`")
        lines += [f"  {line}" for line in _render_sections(sections)]
    if lines:
        yield from ("Members:", "\n".join(lines))


def _render_sections(sections):
    """Yield one list item for each parameter, attribute, return value and exception."""
    for title, body in sections.items():
        if title in ("Returns", "Yields"):
            yield f"- {title}: {_escape_markdown(' '.join(body.split()))}"
        else:
            for name, description in parse_entries(body).items():
                yield f"- {'Raises ' * (title == 'Raises')}`{name}`: {_escape_markdown(description)}"


def _format_signature(name, member):
    """Omit annotations, whose spelling differs between versions of Python."""
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in get_parameters(member)]
    return f"{name}{inspect.Signature(parameters)}"


def parse_docstring(member):
    """Return the text of `member`'s own docstring outside any section, and the body of each section."""
    text = inspect.cleandoc(member.__doc__ or "")
    if inspect.isclass(member):
        if text.startswith(f"{member.__name__}("):  # Generated for a dataclass or a named tuple.
            text = ""
        if inspect.isfunction(initializer := vars(member).get("__init__")):
            text += "\n\n" + inspect.cleandoc(initializer.__doc__ or "")
    sections = {title: textwrap.dedent(body).strip() for title, body in _SECTION.findall(text)}
    return _SECTION.sub("", text).strip(), sections


def parse_entries(section):
    """Return the description under each name of an `Args`, `Attributes` or `Raises` section."""
    return {name: " ".join(description.split()) for name, description in _ENTRY.findall(section)}


def get_public_members(cls):
    """Yield the name of each public method and property that `cls` defines, with its function or property."""
    for name, member in vars(cls).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property):
            yield name, member
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield name, getattr(cls, name)


def get_parameters(member):
    """Return the parameters of a function, a method or a class's constructor, without `self`."""
    if inspect.isclass(member) and not issubclass(member, tuple):
        member = member.__init__
        if not inspect.isfunction(member):
            return []
    signature = inspect.signature(member, annotation_format=annotationlib.Format.STRING)
    return [parameter for parameter in signature.parameters.values() if parameter.name != "self"]


def _escape_markdown(text):
    """Escape the characters that Markdown would interpret, outside code and indented lines."""
    escape = functools.partial(re.sub, r"(`[^`]*`)|([*<])", lambda found: found[1] or f"\\{found[2]}")
    return "\n".join(line if line.startswith("    ") else escape(line) for line in text.splitlines())


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(render_page(page), encoding="utf-8")
