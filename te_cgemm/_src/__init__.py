"""The implementation. Users import from the modules beside this folder, and nothing in here is stable."""
