"""Short projects on real data. Run one from the top of the checkout: `python -m examples.flights.run [FOLDER]`."""
