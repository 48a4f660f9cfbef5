import { badge, bar, byId, element, whole } from "./dom.js";

const WARN_FROM = 0.8;
const MAX_ROWS = 100;

const amount = (text) => Number(text).toLocaleString("en-US", { maximumFractionDigits: 6 });
const share = ({ used, limit }) => (Number(limit) ? Math.min(1, Number(used) / Number(limit)) : 1);

function budgetRow(row) {
  const part = share(row);
  const mark = part >= WARN_FROM ? badge(part < 1 ? "warn" : "bad", `${Math.floor(100 * part)}%`) : "";
  return element(
    "tr",
    "",
    element("td", "", row.tenant, element("span", "faint", row.key ? ` ${row.key}` : ""), mark),
    element("td", "faint", row.budget.replaceAll("_", " ")),
    bar({ active: 100 * part }, 100 * (1 - part)),
    element("td", "number", row.used === null ? "unknown" : amount(row.used)),
    element("td", "number", amount(row.limit)),
    element("td", "number faint", row.renews.slice(0, "YYYY-MM-DD".length)),
  );
}

/** Draws the budgets of GET /status, the most used first. */
export function showBudgets(budgets) {
  const sorted = [...budgets].sort((a, b) => share(b) - share(a) || a.tenant.localeCompare(b.tenant));
  byId("budget-card").hidden = !sorted.length;
  byId("budgets").replaceChildren(...sorted.slice(0, MAX_ROWS).map(budgetRow));
  byId("more-budgets").hidden = sorted.length <= MAX_ROWS;
  byId("more-budgets").textContent = `${whole(sorted.length - MAX_ROWS)} more are less used.`;
}
