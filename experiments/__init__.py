"""One module a study, each with `Config`, `PRESETS`, `run`, `claims` and `plot`."""

QUESTIONS = {
    "quickstart": "What do shortcuts do to a deep net's gradients and loss surface?",
    "shattered": "Do gradients turn into white noise with depth?",
}
