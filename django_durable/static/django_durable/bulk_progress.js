// Asks for the next batch of an action on many runs. Without scripts, the Continue button does.
"use strict";
// Coming back to the page must not start again what was stopped.
if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") {
    // Once it has been drawn, or no progress would ever be seen.
    addEventListener("load", () => setTimeout(() => document.getElementById("bulk-progress").submit(), 50));
}
