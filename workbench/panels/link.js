// The page's side of a LiveOutput: it reports clicks, and keeps the notebook's copy of the still up to date.

// How long an output may be missing, as it is while its cell runs again, before it counts as removed.
const GRACE_MS = 3000;

function clickMessage(target) {
  const action = target.closest("[data-action]")?.dataset.action;
  const cell = target.closest(".wb-map td, .wb-map th");
  if (action || !cell) return action && { action };
  const size = cell.closest("table").rows[0].cells[cell.cellIndex].dataset.size;
  return { action: "choose", row: cell.parentElement.dataset.row ?? null, size: JSON.parse(size ?? "null") };
}

// The places of this panel's stills, as [a cell's outputs, index]. Outside JupyterLab there are none.
function findStills(model) {
  const places = [];
  for (const cell of model.widget_manager?.context?.model?.cells ?? []) {
    for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
      const html = String(cell.outputs.get(index).data["text/html"]);
      if (html.includes(`wb-still ${model.get("name")}`)) places.push([cell.outputs, index]);
    }
  }
  return places;
}

function initialize({ model }) {
  const listening = new AbortController();
  const selector = `.wb-live.${model.get("name")}`;
  let wasShown = false;

  function report(event) {
    const message = event.target.closest?.(selector) && clickMessage(event.target);
    if (message) model.send(message);
  }

  // The kernel updates a still too, but a page that was reloaded no longer knows which output it means.
  function updateStills() {
    const data = model.get("still");
    const places = findStills(model);
    for (const [outputs, index] of places) {
      if (outputs.get(index).data["text/html"] !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
    if (wasShown && !places.length) setTimeout(reportIfRemoved, GRACE_MS);
    wasShown = places.length > 0;
  }

  function reportIfRemoved() {
    const isShown = findStills(model).length || document.querySelector(selector);
    if (!isShown && !listening.signal.aborted) model.send({ action: "removed" });
  }

  // A sweep redraws the map between the press and the release, and then there is no click. A key's click has no detail.
  const options = { capture: true, signal: listening.signal };
  document.addEventListener("mousedown", (event) => event.button === 0 && report(event), options);
  document.addEventListener("click", (event) => event.detail === 0 && report(event), options);
  model.on("change:still", updateStills);
  updateStills();
  model.send({ action: "connected" });
  return () => listening.abort();
}

export default { initialize };
