"""Ten measurements become two components, four families and a map."""

import shutil

from examples.workspace import featurestore, open_workspace, package_file
from featurestore import FeatureStore

folder = open_workspace(__file__)
shutil.copy(package_file("plotnine", "data/mtcars.csv"), folder / "data")
store = FeatureStore(folder / ".featurestore")

featurestore(folder, "register", "features.yaml", "-m", "Find families of cars")
cars = store.fetch("designs").to_pandas()

# What a fit learned is plain data.
shares = store.show("pc")["fits"][0]["parameters"]["explained_variance_ratio"]
print(f"\n{len(shares)} components explain {sum(shares):.1%} of the variance.")
print(f"Correlation of the first with mpg: {cars.pc_1.corr(cars.mpg):.2f}")
store.profile("designs", "loadings", plot=folder / "loadings.png")

for family, members in cars.groupby("family"):
    print(f"\nFamily {family}, {members.mpg.mean():.0f} mpg: {', '.join(members.name)}")

# t-SNE cannot place a new car, so it is an analysis of a build and not a feature.
store.embed("map", perplexity=8, output=folder / "map.parquet", plot=folder / "map.png")
print(f"\nThe figures are in {folder}")
