from featurestore.store.area import Area


class Serving(Area):
    pass
