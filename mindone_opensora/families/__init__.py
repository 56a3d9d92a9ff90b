"""One folder for each model family. Other packages reach them through `registry` alone."""
