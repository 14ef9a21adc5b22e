// Keeps the selection's controls in step with its boxes, and empty filters out of the address.

const boxes = () => [...document.querySelectorAll('#jobs input[name="id"]')];

function showSelection() {
  const form = document.getElementById("act");
  if (!form) return;
  const { scope, action } = form.elements;
  const selected = boxes().filter((box) => box.checked).length;
  const page = document.getElementById("select-page");
  page.checked = selected > 0 && selected === boxes().length;
  page.indeterminate = selected > 0 && !page.checked;
  scope.options[0].textContent = `${selected} selected`;
  for (const button of action) button.disabled = !selected && scope.value !== "all";
}

document.addEventListener("change", ({ target }) => {
  if (target.id === "select-page") for (const box of boxes()) box.checked = target.checked;
  if (target.type === "checkbox") document.getElementById("act").elements.scope.value = "selected";
  showSelection();
});
document.addEventListener("updated", showSelection);
addEventListener("pageshow", showSelection);

document.getElementById("filters").addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value.trim()) formData.delete(name);
});
