const dark = matchMedia("(prefers-color-scheme: dark)");
const follow = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", follow);
follow();

SwaggerUIBundle({
  dom_id: "#swagger",
  url: document.getElementById("schema").href,
  defaultModelsExpandDepth: -1,
  syntaxHighlight: false,
  validatorUrl: null, // or it would send the address to a site of its makers
  plugins: [() => ({ components: { InfoContainer: () => null } })],
});
