"""Reading a compiled program's schedule, and pricing it on one compute lane and one link."""
