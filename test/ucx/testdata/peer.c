/* A UCX peer that does as it is told. It reads one command a line, and answers each
 * with a line that starts with "ok" or "error". It makes progress while it waits.
 * The data of every message is a pattern that a seed selects. */
#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_listener_h listener;
static ucp_ep_h ep;
static ucs_status_t ep_status;
static ucp_conn_request_h client;
static ucp_mem_h memh;
static char *mapped;
static ucp_rkey_h rkey;
static uint64_t remote;
static int event_fd, busy;
static char answer[1 << 14];
static const ucp_request_param_t plain;

#define MAX_ACTIVE 64
static struct active {
  char *header, *data;
  size_t header_length, length;
  void *descriptor;
  ucp_ep_h reply_ep;
} actives[MAX_ACTIVE];
static unsigned actives_arrived, actives_taken;

#define TRY(call) do { ucs_status_t status_ = (call); if (status_ != UCS_OK) return status_; } while (0)
#define WRONG_DATA UCS_ERR_IO_ERROR

static uint64_t pattern(uint64_t seed, size_t word) {
  uint64_t x = (seed * 0x100000001b3 + word + 1) * 0x9e3779b97f4a7c15;
  return x ^ x >> 29;
}

static char *filled(size_t size, uint64_t seed) {
  uint64_t *words = malloc(size + 8);
  for (size_t i = 0; i * 8 < size; i++) words[i] = pattern(seed, i);
  return (char *)words;
}

static ucs_status_t check(const char *data, size_t size, uint64_t seed) {
  for (size_t i = 0; i < size; i += 8) {
    uint64_t want = pattern(seed, i / 8);
    if (size - i >= 8 ? memcmp(data + i, &want, 8) : memcmp(data + i, &want, size - i)) {
      sprintf(answer, "wrong data at %zu of %zu", i, size);
      return WRONG_DATA;
    }
  }
  return UCS_OK;
}

/* Makes progress, or sleeps until there may be some. Returns whether fd is readable. */
static int progress(int fd) {
  struct pollfd fds[] = {{fd, POLLIN}, {event_fd, POLLIN}};
  if (ucp_worker_progress(worker) || (busy && fd < 0)) return 0;
  poll(fds, 2, ucp_worker_arm(worker) == UCS_OK ? 5 : 0);
  return fds[0].revents != 0;
}

static ucs_status_t finish(ucs_status_ptr_t request) {
  ucs_status_t status;
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) progress(-1);
  ucp_request_free(request);
  return status;
}

static ucs_status_t finish_and_free(ucs_status_ptr_t request, void *buffer) {
  ucs_status_t status = finish(request);
  free(buffer);
  return status;
}

static ucs_status_t check_and_free(ucs_status_t status, char *data, size_t size, uint64_t seed) {
  if (status == UCS_OK) status = check(data, size, seed);
  free(data);
  return status;
}

static char *word(void) { char *w = strtok(NULL, " \n"); return w ? w : ""; }
static uint64_t number(void) { return strtoull(word(), NULL, 0); }

static void *unhex(void) {
  static unsigned char bytes[1 << 13];
  char *text = word();
  for (size_t i = 0; text[2 * i]; i++) sscanf(text + 2 * i, "%2hhx", &bytes[i]);
  return bytes;
}

static void say_hex(const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) sprintf(answer + strlen(answer), "%02x", ((const unsigned char *)bytes)[i]);
}

static void on_failure(void *arg, ucp_ep_h failed, ucs_status_t status) { if (failed == ep) ep_status = status; }
static void on_client(ucp_conn_request_h request, void *arg) { client = request; }

static ucs_status_t on_active(void *arg, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *param) {
  struct active *a = &actives[actives_arrived++ % MAX_ACTIVE];
  *a = (struct active){malloc(header_length + 1), malloc(length + 1), header_length, length};
  if (header_length) memcpy(a->header, header, header_length);
  if (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) a->reply_ep = param->reply_ep;
  if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
    a->descriptor = data;
    return UCS_INPROGRESS;
  }
  memcpy(a->data, data, length);
  return UCS_OK;
}

static ucs_status_t create_ep(ucp_ep_params_t params) {
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_handler.cb = on_failure;
  ep_status = UCS_OK;
  return ucp_ep_create(worker, &params, &ep);
}

static struct sockaddr_in socket_address(void) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  inet_pton(AF_INET, word(), &address.sin_addr);
  address.sin_port = htons(number());
  return address;
}

static ucs_status_t do_address(void) {
  ucp_address_t *address;
  size_t size;
  TRY(ucp_worker_get_address(worker, &address, &size));
  say_hex(address, size);
  ucp_worker_release_address(worker, address);
  return UCS_OK;
}

static ucs_status_t do_connect(void) { /* ADDRESS MODE */
  ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, .address = unhex()};
  params.err_mode = number();
  return create_ep(params);
}

static ucs_status_t do_dial(void) { /* IP PORT MODE */
  struct sockaddr_in address = socket_address();
  return create_ep((ucp_ep_params_t){
      UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, .err_mode = number(),
      .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = {(struct sockaddr *)&address, sizeof address}});
}

static ucs_status_t do_listen(void) { /* IP PORT; answers with the port */
  struct sockaddr_in address = socket_address();
  ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                  {(struct sockaddr *)&address, sizeof address}, .conn_handler = {on_client}};
  ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
  TRY(ucp_listener_create(worker, &params, &listener));
  TRY(ucp_listener_query(listener, &attr));
  sprintf(answer, "%d", ntohs(((struct sockaddr_in *)&attr.sockaddr)->sin_port));
  return UCS_OK;
}

static ucp_conn_request_h next_client(void) {
  while (!client) progress(-1);
  ucp_conn_request_h request = client;
  client = NULL;
  return request;
}

static ucs_status_t do_accept(void) {
  return create_ep((ucp_ep_params_t){UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = next_client()});
}

static ucs_status_t do_reject(void) { return ucp_listener_reject(listener, next_client()); }
static ucs_status_t do_flush(void) { return finish(ucp_ep_flush_nbx(ep, &plain)); }

static ucs_status_t do_close(void) {
  if (rkey) ucp_rkey_destroy(rkey);
  ucs_status_t status = finish(ucp_ep_close_nbx(ep, &plain));
  rkey = NULL, ep = NULL;
  return status;
}

static ucs_status_t do_await_failure(void) {
  while (ep_status == UCS_OK) progress(-1);
  return UCS_OK;
}

static ucs_status_t do_tag_send(void) { /* TAG SIZE SEED SYNC */
  uint64_t tag = number(), size = number();
  char *data = filled(size, number());
  return finish_and_free((number() ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(ep, data, size, tag, &plain), data);
}

static ucs_status_t do_tag_recv(void) { /* TAG SIZE SEED ROOM */
  uint64_t tag = number(), size = number(), seed = number(), room = number();
  ucp_tag_recv_info_t info;
  ucp_tag_message_h message;
  while (!(message = ucp_tag_probe_nb(worker, tag, -1, 1, &info))) progress(-1);
  if (info.length != size) return sprintf(answer, "%zu bytes", info.length), WRONG_DATA;
  char *data = malloc(room + 1);
  return check_and_free(finish(ucp_tag_msg_recv_nbx(worker, data, room, message, &plain)), data, size, seed);
}

static ucs_status_t send_active(ucp_ep_h to, unsigned id, size_t header_size, size_t size, uint64_t seed, unsigned flags) {
  char *header = filled(header_size, seed + 1), *data = filled(size, seed);
  ucp_request_param_t param = {UCP_OP_ATTR_FIELD_FLAGS, flags};
  ucs_status_t status = finish_and_free(ucp_am_send_nbx(to, id, header, header_size, data, size, &param), data);
  free(header);
  return status;
}

static ucs_status_t do_active_send(void) { /* ID HEADER_SIZE SIZE SEED FLAGS */
  uint64_t id = number(), header_size = number(), size = number(), seed = number();
  return send_active(ep, id, header_size, size, seed, number());
}

static ucs_status_t do_active_recv(void) { /* HEADER_SIZE SIZE SEED REPLY_ID, where 0 sends no reply */
  uint64_t header_size = number(), size = number(), seed = number(), reply_id = number();
  while (actives_taken == actives_arrived) progress(-1);
  struct active a = actives[actives_taken++ % MAX_ACTIVE];
  if (a.header_length != header_size || a.length != size) return sprintf(answer, "%zu and %zu bytes", a.header_length, a.length), WRONG_DATA;
  ucs_status_t status = a.descriptor ? finish(ucp_am_recv_data_nbx(worker, a.descriptor, a.data, size, &plain)) : UCS_OK;
  TRY(check_and_free(check_and_free(status, a.data, size, seed), a.header, header_size, seed + 1));
  return reply_id ? send_active(a.reply_ep, reply_id, header_size, size, seed, UCP_AM_SEND_FLAG_REPLY) : UCS_OK;
}

static ucs_status_t do_stream_send(void) { /* SIZE SEED */
  uint64_t size = number();
  char *data = filled(size, number());
  return finish_and_free(ucp_stream_send_nbx(ep, data, size, &plain), data);
}

static ucs_status_t do_stream_recv(void) { /* SIZE SEED */
  size_t size = number(), got;
  char *data = malloc(size + 1);
  ucp_request_param_t param = {UCP_OP_ATTR_FIELD_FLAGS, UCP_STREAM_RECV_FLAG_WAITALL};
  return check_and_free(size ? finish(ucp_stream_recv_nbx(ep, data, size, &got, &param)) : UCS_OK, data, size, number());
}

static ucs_status_t do_map(void) { /* SIZE; answers with the address and the key */
  size_t size = number();
  void *key;
  mapped = calloc(size, 1);
  ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, mapped, size};
  TRY(ucp_mem_map(context, &params, &memh));
  TRY(ucp_rkey_pack(context, memh, &key, &size));
  sprintf(answer, "%lu ", (uintptr_t)mapped);
  say_hex(key, size);
  ucp_rkey_buffer_release(key);
  return UCS_OK;
}

static ucs_status_t do_check(void) { /* OFFSET SIZE SEED, in the mapped memory */
  uint64_t offset = number(), size = number();
  return check(mapped + offset, size, number());
}

static ucs_status_t do_open(void) { /* ADDRESS KEY */
  if (rkey) ucp_rkey_destroy(rkey);
  remote = number();
  return ucp_ep_rkey_unpack(ep, unhex(), &rkey);
}

static ucs_status_t do_put(void) { /* OFFSET SIZE SEED */
  uint64_t offset = number(), size = number();
  char *data = filled(size, number());
  TRY(finish_and_free(ucp_put_nbx(ep, data, size, remote + offset, rkey, &plain), data));
  return do_flush();
}

static ucs_status_t do_get(void) { /* OFFSET SIZE SEED */
  uint64_t offset = number(), size = number();
  char *data = malloc(size + 1);
  return check_and_free(finish(ucp_get_nbx(ep, data, size, remote + offset, rkey, &plain)), data, size, number());
}

static ucs_status_t do_atomic(void) { /* NAME WIDTH OFFSET VALUE COMPARE FETCH; answers with the old value */
  static const char *names[] = {[UCP_ATOMIC_OP_ADD] = "add", [UCP_ATOMIC_OP_SWAP] = "swap", [UCP_ATOMIC_OP_CSWAP] = "cswap",
                                [UCP_ATOMIC_OP_AND] = "and", [UCP_ATOMIC_OP_OR] = "or", [UCP_ATOMIC_OP_XOR] = "xor"};
  char *name = word();
  ucp_atomic_op_t op = 0;
  while (strcmp(names[op], name)) op++;
  uint64_t width = number(), offset = number(), value = number(), compare = number(), old = value;
  ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(width), .reply_buffer = &old};
  if (number()) param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
  TRY(finish(ucp_atomic_op_nbx(ep, op, op == UCP_ATOMIC_OP_CSWAP ? &compare : &value, 1, remote + offset, rkey, &param)));
  sprintf(answer, "%lu", width == 4 ? (uint32_t)old : old);
  return do_flush();
}

/* One side of a benchmark: ROLE SIZE COUNT WINDOW. The roles are "ping" and "pong", which
 * take turns, and "source" and "sink", which keep WINDOW messages in flight and end
 * with one empty message back. */
static ucs_status_t do_bench(void) {
  char *role = word();
  uint64_t size = number(), count = number(), window = number();
  char *data = filled(size, 0);
  void **pending = calloc(window, sizeof *pending);
  int ping = !strcmp(role, "ping"), pong = !strcmp(role, "pong"), source = !strcmp(role, "source");
  for (uint64_t i = 0; (ping || pong) && i < count; i++) {
    if (ping) TRY(finish(ucp_tag_send_nbx(ep, data, size, 1, &plain)));
    TRY(finish(ucp_tag_recv_nbx(worker, data, size, 1, -1, &plain)));
    if (pong) TRY(finish(ucp_tag_send_nbx(ep, data, size, 1, &plain)));
  }
  if (!ping && !pong) {
    for (uint64_t i = 0; i < count + window; i++) {
      TRY(finish(pending[i % window]));
      pending[i % window] = i >= count ? NULL : source ? ucp_tag_send_nbx(ep, data, size, 1, &plain)
                                                       : ucp_tag_recv_nbx(worker, data, size, 1, -1, &plain);
    }
    TRY(finish(source ? ucp_tag_recv_nbx(worker, data, 0, 2, -1, &plain) : ucp_tag_send_nbx(ep, data, 0, 2, &plain)));
  }
  free(pending);
  free(data);
  return UCS_OK;
}

static const struct { const char *name; ucs_status_t (*run)(void); } commands[] = {
    {"address", do_address}, {"connect", do_connect}, {"dial", do_dial}, {"listen", do_listen},
    {"accept", do_accept}, {"reject", do_reject}, {"flush", do_flush}, {"close", do_close},
    {"await-failure", do_await_failure}, {"tag-send", do_tag_send}, {"tag-recv", do_tag_recv},
    {"active-send", do_active_send}, {"active-recv", do_active_recv}, {"stream-send", do_stream_send},
    {"stream-recv", do_stream_recv}, {"map", do_map}, {"check", do_check}, {"open", do_open},
    {"put", do_put}, {"get", do_get}, {"atomic", do_atomic}, {"bench", do_bench}};

int main(void) {
  static char line[1 << 14];
  busy = getenv("PEER_POLLS") != NULL;
  ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
  if (getenv("PEER_ATOMICS")) params.features |= UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64;
  ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                    1, UCP_AM_FLAG_WHOLE_MSG, on_active};
  if (ucp_init(&params, NULL, &context) || ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) ||
      ucp_worker_get_efd(worker, &event_fd) || ucp_worker_set_am_recv_handler(worker, &handler))
    return 1;
  for (;;) {
    while (!progress(0)) {}
    if (!fgets(line, sizeof line, stdin)) return 0; /* commands come one at a time, so none stays buffered */
    char *name = strtok(line, " \n");
    ucs_status_t status = UCS_ERR_NOT_IMPLEMENTED;
    answer[0] = 0;
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
      if (!strcmp(name, commands[i].name)) status = commands[i].run();
    if (status == UCS_OK) printf("ok %s\n", answer);
    else printf("error %s %s\n", ucs_status_string(status), answer);
    fflush(stdout);
  }
}
