"""Writes docs/reference/settings.md from the table of settings. Run it after changing the table."""

import enum
from pathlib import Path

from ortmodule import settings
from ortmodule.settings import notices

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "settings.md"
TEXT = """\
# Settings

<!-- Made by scripts/settings_page.py from the tables in ortmodule/settings. -->

Each setting is a keyword of `ORTModule`, and an environment variable of the same name in capitals:

```python
model = ORTModule(model, log_level="INFO")  # or ORTMODULE_LOG_LEVEL=INFO
```

A keyword beats the variable, which beats `DebugOptions`. Variables are read when a module is wrapped. Case and
surrounding spaces do not matter in a value, and an empty one counts as unset. A switch takes `1`, `true`, `yes` or
`on`, and `0`, `false`, `no` or `off`. A bad value is an error that lists the allowed ones, and an unknown `ORTMODULE_*`
name gets a warning with the nearest known one.

| Keyword | Default | Meaning |
|---|---|---|
{settings}

{choices}

## Other variables

| Variable | Meaning |
|---|---|
{others}

These belong to the [original ORTModule](../guides/migration.md). They have no effect, and each says so once.

| Variable | In its place |
|---|---|
{retired}
"""


def shown(default: object) -> str:
    if default is None or default in ("", ()):
        return "unset"
    if isinstance(default, enum.Flag):
        return ", ".join(f"`{flag.name}`" for flag in default)
    return f"`{default.name}`" if isinstance(default, enum.Enum) else f"`{default:d}`"


def page() -> str:
    def variables(table: dict[str, str]) -> str:
        return "\n".join(f"| `{notices.PREFIX}{name}` | {text} |" for name, text in table.items())

    def choices(name: str, kind: type[enum.Enum]) -> str:
        joined = " Join several with `|`." if issubclass(kind, enum.Flag) else ""
        return f"- `{name}` takes {', '.join(f'`{member}`' for member in kind.__members__)}.{joined}"

    fields = settings.TABLE.values()
    return TEXT.format(
        settings="\n".join(f"| `{f.name}` | {shown(f.default)} | {f.metadata['doc']} |" for f in fields),
        choices="\n".join(choices(f.name, type(f.default)) for f in fields if isinstance(f.default, enum.Enum)),
        others=variables(notices.READ_ELSEWHERE),
        retired=variables(notices.RETIRED),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
