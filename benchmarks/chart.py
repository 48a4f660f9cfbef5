"""A bar chart as SVG."""

from html import escape

_WIDTH, _BARS_LEFT, _LONGEST_BAR, _LINE = 760, 290, 410, 20


def bar_chart(title: str, groups: dict[str, dict[str, float]]) -> str:
    """Each group has a scale of its own, from zero."""
    shapes, y = [f'<text x="12" y="26" font-size="15" font-weight="bold">{escape(title)}</text>'], 44
    for group, bars in groups.items():
        shapes.append(f'<text x="12" y="{y + 13}" font-weight="bold">{escape(group)}</text>')
        for name, value in bars.items():
            length = round(_LONGEST_BAR * value / max(bars.values()))
            colour = (
                "#2563eb" if name == "Slotwise" else "#93c5fd" if name.startswith("Slotwise") else "#9ca3af"
            )
            shapes += [
                f'<text x="{_BARS_LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_BARS_LEFT}" y="{y}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{_BARS_LEFT + length + 6}" y="{y + 13}">{value:.0f}</text>',
            ]
            y += _LINE
        y += _LINE // 2
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y}" {font}>'
    return "\n".join([head, f'<rect width="{_WIDTH}" height="{y}" fill="white"/>', *shapes, "</svg>", ""])
