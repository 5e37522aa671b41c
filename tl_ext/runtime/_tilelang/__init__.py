"""Every TileLang and TVM internal that the runtime uses. These move between releases."""
