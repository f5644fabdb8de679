"""A comparison in Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from benchmarks.common.engines import FOVEAL
from benchmarks.common.measuring import heading, row
from benchmarks.common.workloads import MODEL_KEYS
from benchmarks.race.results import Results, Score, describe_limits, digits, peer_names, scores


def markdown(results: Results) -> str:
    parts = [
        f"Measured on {results.date}, on {results.threads} cores of {results.processor}. A figure "
        "is the median of its rounds, with half of their range. The best of a row is in bold."
    ]
    peers = peer_names(results)
    ours = [(engine["name"], engine["isa"]) for engine in results.engines if engine["isa"]]
    for name, isa in ours or [(FOVEAL, results.isa)]:
        best, usual = (describe_limits(results, isa, pick) for pick in (max, median))
        parts.append(f"{name} with `{isa}`, whose limits were {best} at best, and usually {usual}:")
        shares = ["Of limit", "Of usual limit"]
        header = ["", "Rounds", "Limit", name, *shares, "Against the best peer", *peers]
        parts.append(_table(header, [_speed_row(score, name) for score in scores(results, isa)]))
    names = [engine["name"] for engine in results.engines]
    parts += [_table(["", *names], _server_rows(results, names)), "\n".join(_notes(results))]
    return "\n\n".join(parts) + "\n"


def _speed_row(score: Score, engine: str) -> list[str]:
    figure = score.figure
    present = [name for name in (engine, *score.peers) if name in score.times]
    cells = dict.fromkeys([engine, *score.peers], "")
    for name in present:
        cells[name] = figure.show(score.seconds(name))
        if len(present) > 1 and name == min(present, key=score.seconds):
            cells[name] = f"**{cells[name]}**"
        if len(score.times[name]) > 1:
            cells[name] += f" ±{score.spread(name):.0%}"
    lead = score.lead(engine) if engine in present else None
    return [
        f"{figure.label} ({figure.unit})",
        str(min((len(score.times[name]) for name in present), default=0)),
        figure.show(score.limit),
        cells[engine],
        f"{score.share(engine):.0%}" if engine in present else "",
        f"{score.usual_share(engine):.0%}" if engine in present else "",
        "" if lead is None else f"{lead:.2f}x",
        *(cells[peer] for peer in score.peers),
    ]


def _server_rows(results: Results, names: Sequence[str]) -> Iterator[list[str]]:
    columns = [("ready", "ready to serve (s)", 1), ("peak_resident", "peak RSS (GB)", 1e9)]
    for column, label, unit in columns:
        for model in MODEL_KEYS.values():
            values = {s["engine"]: s[column] for s in results.servers if s["model"] == model}
            if values:
                cells = (digits(values[name] / unit) if values.get(name) else "" for name in names)
                yield [f"{model}, {label}", *cells]


def _notes(results: Results) -> Iterator[str]:
    for engine in results.engines:
        workloads: dict[str, list[str]] = {}
        for blank in results.blanks:
            if blank["engine"] == engine["name"]:
                workloads.setdefault(blank["reason"], []).append(blank["workload"])
        blanks = (f"No {' or '.join(names)}: {reason}." for reason, names in workloads.items())
        sentences = [f"{engine['name']} {engine['version']}.", engine["note"], *blanks]
        yield "- " + " ".join(filter(None, sentences))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([heading(*header), *(row(*cells) for cells in rows)])
