from featurestore.store.area import Area


class Upkeep(Area):
    pass
