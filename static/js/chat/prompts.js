import { complain, post } from "./post.js";

document.getElementById("trial")?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = event.target.querySelector(".primary");
  button.disabled = true;
  const reply = await post(event.target.action, new FormData(event.target));
  button.disabled = false;
  complain(document.getElementById("refusal"), reply);
  if (reply.url) location.assign(reply.url);
});
