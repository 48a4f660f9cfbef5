export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, never markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const whole = (value) => Math.round(value).toLocaleString("en-US");
export const badge = (tone, text) => element("span", `badge ${tone}`, text);

/** A table cell with a bar, whose segments have the names in `sizes` as their classes. */
export function bar(sizes, room) {
  const parts = Object.entries({ ...sizes, room }).filter(([, size]) => size > 0);
  const segments = parts.map(([name, size]) => {
    const segment = element("i", name);
    segment.style.flex = `${size} 1 0`;
    return segment;
  });
  return element("td", "context", element("div", "bar", ...segments));
}
