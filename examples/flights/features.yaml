# Will a flight arrive late, given only what was known at its scheduled departure?
# The data is `nycflights13`, by Hadley Wickham, from the US Bureau of Transportation Statistics, the FAA and ASOS.

sources:
  flights: {path: data/flights.parquet, time: departs_at, available: known_at}
  weather: {path: data/weather.parquet, key: origin, time: time_hour, available: known_at}
  planes: {path: data/planes.csv, key: tailnum}

features:
  late:
    transform: formula
    expr: coalesce(flights.arr_delay > 15, true)
    description: Over 15 minutes late, or cancelled or diverted

  # History of the label. A flight counts only once it has arrived.
  carrier_late:
    transform: aggregate
    input: late
    by: carrier
    agg: mean
    window: [6h, 7d]
    description: The share of the carrier's recent flights that were late
  origin_delay:
    transform: aggregate
    input: flights.arr_delay
    by: origin
    agg: [mean, count]
    window: 24h
    description: How late recent flights from the same airport arrived, and how many there were
  dest_delay:
    transform: aggregate
    input: flights.arr_delay
    by: dest
    agg: mean
    window: 24h
    description: How late recent flights to the same destination arrived
  route_late:
    transform: aggregate
    input: late
    by: [carrier, flight]
    agg: mean
    window: 30d
    description: How often this flight number was late in the past month

  sky:
    transform: lookup
    input: [weather.wind_speed, weather.visib, weather.precip, weather.humid]
    max_age: 3h
    description: The last report at the airport of departure
  plane_age:
    transform: formula
    expr: flights.year - planes.year
    description: The plane's age in years
  seats:
    transform: impute
    input: planes.seats
    strategy: median
    description: The plane's size, with the median for one that is not on record

  departs:
    transform: date_parts
    input: flights.departs_at
    parts: [hour, day_of_week]
    timezone: America/New_York
    description: When it is due to leave, on New York's clocks
  origin_is:
    transform: one_hot
    input: flights.origin
    description: Which of New York's three airports it leaves from
  dest_risk:
    transform: target_encode
    input: flights.dest
    description: How often flights to this destination are late
  log_distance:
    transform: log
    input: flights.distance
    description: The length of the flight, on a log scale

training_sets:
  late_arrivals:
    source: flights
    label: late
    keep: [carrier, flight, departs_at]
    split: {method: time, test: 2013-11-01}
    features:
      [carrier_late, origin_delay, dest_delay, route_late, sky, plane_age, seats, departs, origin_is, dest_risk, log_distance]
