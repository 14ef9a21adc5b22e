// Takes the reader to the first error, which may be far down the form.
document.querySelector("[aria-invalid]")?.focus();
