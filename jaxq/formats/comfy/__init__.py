"""The single files of image models that ComfyUI reads: one or several networks, and no config."""
