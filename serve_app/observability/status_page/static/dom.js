export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, never markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const whole = (value) => Math.round(value).toLocaleString("en-US");
