# Which customers are about to leave? The data is made up.

sources:
  reviews:                        # one row for each time that an account was reviewed
    path: data/reviews.csv
    key: customer_id
    time: reviewed_at
  payments:
    path: data/payments.csv
    key: customer_id
    time: paid_at
    available: recorded_at        # a pushed row that leaves it out gets its arrival time
    id: payment_id
    refresh: live                 # it takes pushed rows, and its windows slide online

features:
  age_filled: {transform: impute, input: reviews.age, strategy: median}
  age_z:
    transform: standardize
    input: age_filled
    description: Age, in standard deviations from the training mean
    owner: growth
  plan_is: {transform: one_hot, input: reviews.plan}
  city_risk:
    transform: target_encode
    input: reviews.city
    description: The share of the city's other customers who left
  spend_30d:
    transform: aggregate
    input: payments.amount
    agg: sum
    window: 30d
    description: Paid in the 30 days before the review
  spend_log: {transform: log, input: spend_30d, offset: 1}

training_sets:
  churn:
    source: reviews
    label: churned
    keep: [customer_id]           # passed through, and not part of X
    split: {method: time, test: 0.2}
    features: [age_z, plan_is, city_risk, spend_log, reviews.tickets]
