"""The `Backbone` interface, and a folder for each architecture."""
