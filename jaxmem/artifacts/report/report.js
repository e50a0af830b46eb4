// Filters the SID tree. The rest of the page works without JavaScript.
const filterInput = document.getElementById("filter");
if (filterInput) {
  const leaves = [...document.querySelectorAll(".tree .leaf")].map((leaf) => [leaf, leaf.textContent.toLowerCase()]);
  const branches = [...document.querySelectorAll(".tree .branch")];
  filterInput.hidden = false;
  filterInput.addEventListener("input", () => {
    const words = filterInput.value.toLowerCase().split(/\s+/).filter(Boolean);
    let matchCount = 0;
    for (const [leaf, text] of leaves) {
      leaf.hidden = !words.every((word) => text.includes(word));
      matchCount += !leaf.hidden;
    }
    for (const branch of branches) {
      branch.hidden = !branch.querySelector(".leaf:not([hidden])");
      branch.open = words.length > 0 && matchCount <= 200;
    }
    document.getElementById("match-count").textContent = words.length ? `${matchCount} found` : "";
  });
}
