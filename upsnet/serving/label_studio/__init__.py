"""An ML backend for Label Studio: its routes, the project's labelling config, and the fetching of images."""
