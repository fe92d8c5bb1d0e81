def server_rate(client_rate, central_rate):
    return central_rate / client_rate
