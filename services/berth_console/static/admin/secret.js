const secret = document.getElementById("secret");
const button = document.getElementById("copy");

button.addEventListener("click", async () => {
  getSelection().selectAllChildren(secret);
  try {
    await navigator.clipboard.writeText(secret.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected: copy it with your keyboard"; // Only a secure page may write to the clipboard.
  }
});

// The browser may keep a page that is left, for its Back button.
addEventListener("pagehide", () => (secret.textContent = ""));
