import { ApiError, get, storedKey, storeKey } from "./api.js";
import { offerModels, startChat } from "./chat.js";
import { byId } from "./dom.js";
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
        showConnection("good", "Live");
      }
    } catch (error) {
      if (turn !== watching) return;
      if (error.status === 401 || error.status === 403) {
        // Asking again would only add a refusal to the server's log and metrics each second.
        new StatusView().show([]);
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
