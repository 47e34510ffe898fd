from devices import eight_cpu_devices, quick_compilation  # noqa: F401
