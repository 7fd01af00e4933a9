from featurestore.store.area import Area


class Tracking(Area):
    pass
