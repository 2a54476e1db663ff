"""The gates around a formal run: preflight, smoke, pilot, approval, audit and publication."""
