import { ApiError, get, storedKey, storeKey } from "./api.js";
import { showBudgets } from "./budgets.js";
import { offerModels, startChat } from "./chat.js";
import { byId, element } from "./dom.js";
import { StatusView } from "./status.js";

const POLL_MS = 1000;

let watching = 0; // counts the calls of `watch`, so that an answer to an earlier key is dropped

function showConnection(tone, label, notice = "") {
  byId("connection").className = `badge ${tone}`;
  // Written only on a change, or a screen reader would repeat it at each poll.
  if (byId("connection").textContent !== label) byId("connection").textContent = label;
  if (byId("notice").textContent !== notice) byId("notice").textContent = notice;
  byId("notice").hidden = !notice;
  byId("status").classList.toggle("stale", tone !== "good");
}

function showProblems(problems) {
  const list = byId("problems");
  list.hidden = !problems.length;
  // Written only on a change, so that the text can be selected and copied.
  if (list.textContent !== problems.join("")) list.replaceChildren(...problems.map((text) => element("li", "", text)));
}

async function watch() {
  const turn = ++watching;
  const view = new StatusView();
  let models = null;
  while (turn === watching) {
    try {
      if (!document.hidden) {
        const [status, listed] = await Promise.all([get("status"), models ?? get("v1/models")]);
        if (turn !== watching) return;
        if (!models) offerModels(listed.data.map((model) => model.id));
        models = listed;
        view.show(status.replicas);
        showBudgets(status.budgets);
        showProblems(status.problems);
        showConnection("good", "Live");
      }
    } catch (error) {
      if (turn !== watching) return;
      if (error.status === 401 || error.status === 403) {
        // Asking again would only add a refusal to the server's log and metrics each second.
        new StatusView().show([]);
        showBudgets([]);
        showProblems([]);
        byId("no-replicas").hidden = byId("no-tenants").hidden = true;
        showConnection("warn", "Key needed", storedKey() ? error.message : "This server needs an API key.");
        return;
      }
      models = null;
      showConnection("bad", "Offline", error instanceof ApiError ? error.message : "The server does not answer.");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

byId("key").value = storedKey();
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  storeKey(byId("key").value.trim());
  watch();
});
startChat();
watch();
