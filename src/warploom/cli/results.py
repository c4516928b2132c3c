"""What the benchmark measured: its JSON form, its tables and its plot."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from rich.table import Column, Table

from warploom.errors import ArgumentError

OURS = "warploom"  # and the prefix of its variants
BASELINE = "cublas"
BEST_PEER = "best-peer"


def baseline_of(suite: str) -> str:
    return "torch" if suite.endswith("moe") else BASELINE


@dataclass
class Result:
    """One shape. Each contender has either a time and an error, or a failure."""

    suite: str
    group: str
    shape: list[int]
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative, against an fp32 product
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return "x".join(map(str, self.shape))

    def time(self, name: str) -> float | None:
        return _least_of_peers(self.microseconds) if name == BEST_PEER else self.microseconds.get(name)

    def speedup(self, name: str, over: str | None = None) -> float | None:
        time, other = self.time(name), self.time(over or baseline_of(self.suite))
        return other / time if time and other else None


@dataclass
class Report:
    setting: dict[str, str]  # the GPU, and the version of each package
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, paths: Sequence[Path]) -> Report:
        """Joins saved runs on one kind of GPU. Where two have the same shape, the later stands."""
        setting: dict[str, str] = {}
        results: dict[tuple[str, str], Result] = {}
        for path in paths:
            try:
                saved = json.loads(path.read_bytes())
                gpu, rows = saved["setting"]["gpu"], [Result(**row) for row in saved["results"]]
            except (ValueError, KeyError, TypeError) as error:
                raise ArgumentError(f"{path} was not written by `warploom bench`: {error!r}") from None
            if setting.get("gpu", gpu) != gpu:
                raise ArgumentError(f"{path} was measured on {gpu}, but the files before it on {setting['gpu']}")
            setting |= saved["setting"]
            results |= {(result.suite, result.label): result for result in rows}
        return cls(setting, list(results.values()))

    def suites(self) -> dict[str, list[Result]]:
        names = dict.fromkeys(result.suite for result in self.results)
        return {name: [result for result in self.results if result.suite == name] for name in names}

    def tables(self) -> Iterator[Table]:
        for suite, results in self.suites().items():
            yield _times_table(suite, results)
            yield _means_table(suite, results)

    def plot(self, path: Path) -> None:
        """A panel to each suite, of the mean speed-ups. A contender that failed on part of a group has no bar there."""
        require_matplotlib()
        if not self.results:
            raise ArgumentError("there are no results to plot")
        from matplotlib.figure import Figure

        suites = self.suites()
        palette = {name: f"C{index}" for index, name in enumerate(_contenders(self.results))}
        figure = Figure(figsize=(10, 0.5 + 2.8 * len(suites)), layout="constrained")
        figure.suptitle(
            f"Speed-up over 16-bit cuBLAS or torch on {self.setting['gpu']} (geometric mean; higher is better)"
        )
        for axes, (suite, results) in zip(figure.subplots(len(suites), squeeze=False).flat, suites.items()):
            groups, names = _groups(results), [name for name in _contenders(results) if name != baseline_of(suite)]
            width = 0.8 / max(len(names), 3)
            for index, name in enumerate(names):
                offset = (index - (len(names) - 1) / 2) * width
                means = [_whole_mean(members, name) for members in groups.values()]
                bars = axes.bar([x + offset for x in range(len(groups))], means, width, label=name, color=palette[name])
                axes.bar_label(bars, fmt="%.2f", fontsize=7)
            axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
            axes.set(title=suite, xticks=range(len(groups)), xticklabels=list(groups), xlim=(-0.5, len(groups) - 0.5))
            axes.margins(y=0.1)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        figure.savefig(path, dpi=150)


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise ArgumentError("a plot needs matplotlib: install the extra, pip install '.[plot]'")


def _least_of_peers(figures: dict[str, float]) -> float | None:
    return min((figure for name, figure in figures.items() if not name.startswith(OURS)), default=None)


def _contenders(results: Iterable[Result]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in (*result.microseconds, *result.failures))
    return sorted(names, key=lambda name: (not name.startswith(OURS), name != BASELINE, name))


def _groups(results: list[Result]) -> dict[str, list[Result]]:
    names = dict.fromkeys(result.group for result in results)
    groups = {name: [result for result in results if result.group == name] for name in names}
    return groups | {"all": results} if len(groups) > 1 else groups


def _speedups(results: list[Result], name: str, over: str | None = None) -> list[float]:
    return [speedup for result in results if (speedup := result.speedup(name, over))]


def _whole_mean(results: list[Result], name: str) -> float:
    speedups = _speedups(results, name)
    return geometric_mean(speedups) if len(speedups) == len(results) else float("nan")


def _times_table(suite: str, results: list[Result]) -> Table:
    names, baseline = _contenders(results), baseline_of(suite)
    table = _table(
        f"{suite}: microseconds", "shape", *names, f"vs-{baseline}", "vs-best peer", "error", "least-peer error"
    )
    for result in results:
        table.add_row(
            result.label,
            *("failed" if name in result.failures else _cell(result.time(name), ".1f") for name in names),
            *(_cell(result.speedup(OURS, over), ".2f") for over in (baseline, BEST_PEER)),
            *(_cell(error, ".2e") for error in (result.errors.get(OURS), _least_of_peers(result.errors))),
        )
    return table


def _means_table(suite: str, results: list[Result]) -> Table:
    baseline = baseline_of(suite)
    names = [name for name in (*_contenders(results), BEST_PEER) if name != baseline]
    title = f"{suite}: geometric mean speed-up over 16-bit {'cuBLAS' if baseline == BASELINE else baseline}"
    table = _table(title, "group", *names, f"worst-vs {baseline}", "worst-vs best peer")
    for group, members in _groups(results).items():
        means = []
        for name in names:
            speedups = _speedups(members, name)
            part = "" if len(speedups) == len(members) else f" ({len(speedups)} of {len(members)})"
            means.append(f"{geometric_mean(speedups):.3f}{part}" if speedups else "-")
        worst = (min(_speedups(members, OURS, over), default=None) for over in (baseline, BEST_PEER))
        table.add_row(group, *means, *(_cell(speedup, ".2f") for speedup in worst))
    return table


def _table(title: str, first: str, *headers: str) -> Table:
    """A header breaks at its first hyphen, to keep the columns narrow."""
    columns = (Column(header.replace("-", "\n", 1), justify="right", no_wrap=True) for header in headers)
    return Table(Column(first, no_wrap=True), *columns, title=f"\n{title}", title_justify="left", box=None)


def _cell(figure: float | None, style: str) -> str:
    return "-" if figure is None else format(figure, style)
