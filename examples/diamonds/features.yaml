# What is a diamond worth? The data is ggplot2's `diamonds`, as the plotnine package ships it.

sources:
  diamonds: {path: data/diamonds.csv}

features:
  log_price:
    transform: log
    input: diamonds.price
    description: The price on a log scale, so that errors are relative
  log_carat:
    transform: log
    input: diamonds.carat
    description: The weight on a log scale
  carat_z:
    transform: standardize
    input: log_carat
    description: The log weight, against that of a typical stone
  volume:
    transform: formula
    expr: nullif(diamonds.x * diamonds.y * diamonds.z, 0)
    description: A size of zero was never measured
  volume_filled:
    transform: impute
    input: volume
    strategy: median
    description: The volume, with the median for a stone that was never measured
  log_volume:
    transform: log
    input: volume_filled
    description: The volume on a log scale
  cut_rank:
    transform: ordinal
    input: diamonds.cut
    order: [Fair, Good, Very Good, Premium, Ideal]
    description: The quality of the cut, from worst to best
  color_is:
    transform: one_hot
    input: diamonds.color
    description: The colour grade, from D to J
  clarity_code:
    transform: ordinal
    input: diamonds.clarity
    description: The clarity grade, as a number
  depth_band:
    transform: bin
    input: diamonds.depth
    method: quantile
    bins: 4
    description: Which quarter of the stones it is in, by depth

training_sets:
  prices:
    source: diamonds
    label: log_price
    features: [carat_z, log_volume, cut_rank, color_is, clarity_code, depth_band]
