// Takes the reader to the first error, which may be far down the form.
document.querySelector("[aria-invalid]")?.focus();

// The console refuses a larger form unread, and so could not give back what was typed.
const MAX_BYTES = 2 ** 20;
const form = document.querySelector(".submitting");
form.addEventListener("input", () => {
  const size = new URLSearchParams(new FormData(form)).toString().replaceAll("%0A", "%0D%0A").length;
  const problem = size < MAX_BYTES ? "" : 'This is too large for the console. Submit it with "berth submit".';
  form.querySelector("textarea").setCustomValidity(problem);
});
