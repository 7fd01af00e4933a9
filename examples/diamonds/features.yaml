# What is a diamond worth? The data is ggplot2's `diamonds`, as the plotnine package ships it.

sources:
  diamonds: {path: data/diamonds.csv}

features:
  log_price: {transform: log, input: diamonds.price}
  log_carat: {transform: log, input: diamonds.carat}
  carat_z: {transform: standardize, input: log_carat}
  volume:
    transform: formula
    expr: nullif(diamonds.x * diamonds.y * diamonds.z, 0)
    description: A size of zero was never measured
  volume_filled: {transform: impute, input: volume, strategy: median}
  log_volume: {transform: log, input: volume_filled}
  cut_rank: {transform: ordinal, input: diamonds.cut, order: [Fair, Good, Very Good, Premium, Ideal]}
  color_is: {transform: one_hot, input: diamonds.color}
  clarity_code: {transform: ordinal, input: diamonds.clarity}
  depth_band: {transform: bin, input: diamonds.depth, method: quantile, bins: 4}

training_sets:
  prices:
    source: diamonds
    label: log_price
    features: [carat_z, log_volume, cut_rank, color_is, clarity_code, depth_band]
