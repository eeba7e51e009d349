"""The runtime: it loads executables, records them and replays them."""
