// The buttons under an answer depend on its run's status, so they are fetched again when that changes.
"use strict";
let latest = 0;
document.addEventListener("durable:status", async () => {
  const own = ++latest;
  const html = await fetch(location.href).then((answer) => answer.text(), () => "");
  const fresh = new DOMParser().parseFromString(html, "text/html").getElementById("actions");
  const shown = document.getElementById("actions");
  // Replacing them for nothing would lose a click or the focus.
  if (fresh && own === latest && fresh.textContent !== shown.textContent) shown.replaceWith(fresh);
});
