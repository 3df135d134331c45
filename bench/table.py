"""A run's figures as Markdown: for each topic, its comparisons, its growth and its notes."""

from dataclasses import dataclass, field

from gpu_pe.memory import format_bytes

_COMPARISONS = "Job", "Backend", "Ours", "Fastest peer", "Its time", "Ratio", "Target", "Our memory"
_GROWTH = "Ten times the size", "Backend", "Ours", "Time", "Our memory", "Memory", "Work"


def format_number(number):
    return f"{float(f'{number:.3g}'):,g}"


def format_duration(seconds):
    return f"{format_number(seconds)} s" if seconds >= 1 else f"{format_number(seconds * 1e3)} ms"


def format_table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


@dataclass
class Topic:
    title: str
    comparisons: list = field(default_factory=list)
    growth: list = field(default_factory=list)
    notes: list = field(default_factory=list)

    def add_comparison(self, job, backend, our_seconds, peers, target, peak):
        """``peers`` has each one's seconds, and may be empty."""
        cells = ["no peer", "", "", ""]
        if peers:
            fastest = min(peers, key=peers.get)
            ratio = peers[fastest] / our_seconds
            verdict = f"{target:g}x" if ratio >= target else f"{target:g}x **missed**"
            cells = [fastest, format_duration(peers[fastest]), f"{format_number(ratio)}x", verdict]
        self.comparisons.append(
            [job, backend, format_duration(our_seconds), *cells, format_bytes(peak)]
        )

    def add_growth(self, job, backend, times, peaks, work):
        """The larger job's figures, and their multiples of the smaller one's."""
        time, memory = (
            f"{format_number(large / max(small, 1e-9))}x" for small, large in (times, peaks)
        )
        cells = format_duration(times[1]), time, format_bytes(peaks[1]), memory, f"{work:,}x"
        self.growth.append([job, backend, *cells])

    def __str__(self):
        notes = "\n".join(f"- {note}" for note in self.notes)
        parts = (
            format_table(_COMPARISONS, self.comparisons),
            format_table(_GROWTH, self.growth),
            notes,
        )
        return "\n\n".join([f"### {self.title}", *filter(None, parts)])
