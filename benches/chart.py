"""Draws how many times as fast as its best peer each job is, as SVG."""

from math import log2

LINE, LEFT, PER_DOUBLING = 18, 290, 80


def draw(bars: list[tuple[str, float, str]]) -> str:
    """Each bar is a job, its ratio and its peer. They start at a ratio of 1."""
    height = LINE * (len(bars) + 2)
    size = f'width="760" height="{height}" font-family="sans-serif" font-size="12"'
    title = "Times as fast as the best peer, from Python on the CPU (log scale)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="{LINE}" font-weight="bold">{title}</text>',
    ]
    for line, (job, ratio, peer) in enumerate(sorted(bars, key=lambda bar: -bar[1]), 2):
        y, (start, end) = LINE * line, sorted([LEFT, LEFT + round(PER_DOUBLING * log2(ratio))])
        colour = "#2a7ab9" if ratio >= 1 else "#c0392b"
        parts += [
            f'<text x="{LEFT - 60}" y="{y}" text-anchor="end">{job}</text>',
            f'<rect x="{start}" y="{y - 11}" width="{end - start + 1}" height="13" fill="{colour}"/>',
            f'<text x="{end + 6}" y="{y}">{ratio:.1f}x {peer}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
