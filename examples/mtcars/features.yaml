# What kinds of car are there? The data is from Motor Trend's road tests of 1974 (Henderson and Velleman, 1981),
# as the plotnine package ships it.

sources:
  cars: {path: data/mtcars.csv}

features:
  pc:
    transform: pca
    input: [cars.cyl, cars.disp, cars.hp, cars.drat, cars.wt, cars.qsec, cars.vs, cars.am, cars.gear, cars.carb]
    components: 0.8               # as many as it takes to explain 80% of the variance
    description: The main ways in which the cars' designs differ
  family:
    transform: kmeans
    input: pc
    clusters: 4
    standardize: false            # a component that explains more should count for more
    n_init: 10
    description: Which of four kinds of design the car has
  gearbox:
    transform: map
    input: cars.am
    mapping: {0: automatic, 1: manual}
    default: null
    description: The kind of gearbox, in words

training_sets:
  designs:
    source: cars
    keep: [name, mpg]             # fuel economy is no part of the components, so it can test them
    features: [pc, family]
  map:
    source: cars
    label: gearbox                # it colours the map, and has no part in drawing it
    split: none
    keep: [name]
    features: [cars.mpg, cars.cyl, cars.disp, cars.hp, cars.drat, cars.wt, cars.qsec, cars.vs, cars.gear, cars.carb]
