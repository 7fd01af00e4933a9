from featurestore.store.area import Area


class Analysing(Area):
    pass
