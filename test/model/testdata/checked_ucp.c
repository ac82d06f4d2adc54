// checked_ucp moves data with libucp and compares every byte, which ucx_perftest
// does not. UCX's environment chooses the device and the transport.
//
//     checked_ucp [am] [tag] [rma] [atomic]
//
// Both ends live in this one process, each with a context of its own, so that
// neither spins while the other waits for an emulated CPU. The rma checks need a
// device that serves reads by itself: UCX's fence does not return until they end.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CHECK(call) check_status(call, #call)
#define FAIL(...) (fprintf(stderr, "FAIL: " __VA_ARGS__), fputc('\n', stderr), exit(1))

enum { MEMORY_SIZE = 1 << 19, GUARD = 64, UNTOUCHED = 0xee, AM_ID = 7, PATIENCE_SECONDS = 60 };

// These lie on both sides of what fits a CQE, a send entry, a packet and a
// bounce buffer.
static const size_t sizes[] = {1, 4, 8, 31, 32, 33, 64, 65, 200, 1000, 2000, 4090, 4097, 8300, 20000, 70001, 300000};

struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucp_mem_h registration;
    uint8_t *memory;
};

static struct side origin, target;
static ucp_rkey_h rkey; // with which origin reaches target's memory
static const ucp_request_param_t defaults;
static unsigned checks, seed;

static void check_status(ucs_status_t status, const char *what)
{
    if (status != UCS_OK)
        FAIL("%s: %s", what, ucs_status_string(status));
}

static void progress(time_t since, const char *what)
{
    ucp_worker_progress(origin.worker);
    ucp_worker_progress(target.worker);
    if (time(NULL) - since > PATIENCE_SECONDS)
        FAIL("%s never finished", what);
}

static void finish(ucs_status_ptr_t request, const char *what)
{
    if (!UCS_PTR_IS_PTR(request)) {
        check_status(UCS_PTR_STATUS(request), what);
        return;
    }
    for (time_t since = time(NULL); ucp_request_check_status(request) == UCS_INPROGRESS;)
        progress(since, what);
    check_status(ucp_request_check_status(request), what);
    ucp_request_free(request);
}

static void flush(void) { finish(ucp_ep_flush_nbx(origin.ep, &defaults), "flush"); }

static uint8_t pattern(size_t i) { return (uint8_t)(seed * 31 + i * 7 + (i >> 8) + (i >> 16)); }

// prepare gives from a new pattern, and marks to and the guards around it.
static void prepare(uint8_t *from, uint8_t *to, size_t size)
{
    seed++;
    for (size_t i = 0; i < size; i++)
        from[i] = pattern(i);
    memset(to - GUARD, UNTOUCHED, size + 2 * GUARD);
}

static void verify(const uint8_t *got, size_t size, const char *what)
{
    for (size_t i = 0; i < size; i++)
        if (got[i] != pattern(i))
            FAIL("%s of %zu bytes: byte %zu is %#x, not %#x", what, size, i, got[i], pattern(i));
    for (int i = 0; i < GUARD; i++)
        if (got[-1 - i] != UNTOUCHED || got[size + i] != UNTOUCHED)
            FAIL("%s of %zu bytes wrote outside its buffer", what, size);
    checks++;
}

// buffer is misaligned on purpose.
static uint8_t *buffer(struct side *side) { return side->memory + GUARD + 3; }

static void open_side(struct side *side)
{
    ucp_params_t features = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_AM | UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
    };
    CHECK(ucp_init(&features, NULL, &side->context));
    CHECK(ucp_worker_create(side->context, &(ucp_worker_params_t){0}, &side->worker));
    side->memory = mmap(NULL, MEMORY_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (side->memory == MAP_FAILED)
        FAIL("no memory");
    ucp_mem_map_params_t range = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = side->memory,
        .length = MEMORY_SIZE,
    };
    CHECK(ucp_mem_map(side->context, &range, &side->registration));
}

static void connect_side(struct side *side, struct side *peer)
{
    ucp_worker_attr_t worker = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    CHECK(ucp_worker_query(peer->worker, &worker));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = worker.address};
    CHECK(ucp_ep_create(side->worker, &params, &side->ep));
    ucp_worker_release_address(peer->worker, worker.address);
}

static void exchange_key(void)
{
    void *packed;
    size_t size;
    CHECK(ucp_rkey_pack(target.context, target.registration, &packed, &size));
    CHECK(ucp_ep_rkey_unpack(origin.ep, packed, &rkey));
    ucp_rkey_buffer_release(packed);
}

static struct {
    int arrived;
    size_t size;
    ucs_status_ptr_t rendezvous;
} message;

static ucs_status_t on_message(void *arg, const void *header, size_t header_size, void *data, size_t size,
                               const ucp_am_recv_param_t *param)
{
    (void)arg;
    if (header_size != sizeof(seed) || memcmp(header, &seed, sizeof(seed)) != 0 || size != message.size)
        FAIL("an active message of %zu bytes has the wrong header, or the size %zu", message.size, size);
    message.arrived = 1;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        message.rendezvous = ucp_am_recv_data_nbx(target.worker, data, buffer(&target), size, &defaults);
    else
        memcpy(buffer(&target), data, size);
    return UCS_OK;
}

static void check_active_messages(void)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
        .id = AM_ID,
        .cb = on_message,
    };
    CHECK(ucp_worker_set_am_recv_handler(target.worker, &handler));
    for (size_t i = 0; i < COUNT(sizes); i++) {
        message.arrived = 0, message.size = sizes[i], message.rendezvous = NULL;
        prepare(buffer(&origin), buffer(&target), sizes[i]);
        finish(ucp_am_send_nbx(origin.ep, AM_ID, &seed, sizeof(seed), buffer(&origin), sizes[i], &defaults), "active message");
        for (time_t since = time(NULL); !message.arrived;)
            progress(since, "active message");
        finish(message.rendezvous, "active message's data");
        verify(buffer(&target), sizes[i], "active message");
    }
}

static ucs_status_ptr_t receive_tagged(size_t size)
{
    return ucp_tag_recv_nbx(target.worker, buffer(&target), size, seed, ~(ucp_tag_t)0, &defaults);
}

// await_target returns once the device has seen all that target has posted, since
// a message could otherwise overtake the receive that it should match.
static void await_target(void)
{
    const ucp_tag_t tag = 0;
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(origin.worker, NULL, 0, tag, ~(ucp_tag_t)0, &defaults);
    finish(ucp_tag_send_nbx(target.ep, NULL, 0, tag, &defaults), "empty message");
    finish(receive, "empty message");
}

static void check_tagged(size_t size, int expected, int synchronous)
{
    const char *what = expected ? "expected tagged message" : "unexpected tagged message";
    prepare(buffer(&origin), buffer(&target), size);
    ucs_status_ptr_t receive = expected ? receive_tagged(size) : NULL;
    await_target();
    ucs_status_ptr_t send = (synchronous ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(origin.ep, buffer(&origin), size, seed, &defaults);
    if (!expected) {
        ucp_tag_recv_info_t info;
        for (time_t since = time(NULL); !ucp_tag_probe_nb(target.worker, seed, ~(ucp_tag_t)0, 0, &info);)
            progress(since, what);
        receive = receive_tagged(size);
    }
    finish(receive, what);
    finish(send, what);
    verify(buffer(&target), size, what);
}

static void check_tags(void)
{
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (int mode = 0; mode < 4; mode++)
            check_tagged(sizes[i], mode & 1, mode >> 1);
}

static void check_puts_and_gets(void)
{
    uint64_t remote = (uintptr_t)buffer(&target);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        prepare(buffer(&origin), buffer(&target), sizes[i]);
        finish(ucp_put_nbx(origin.ep, buffer(&origin), sizes[i], remote, rkey, &defaults), "put");
        flush();
        verify(buffer(&target), sizes[i], "put");

        prepare(buffer(&target), buffer(&origin), sizes[i]);
        finish(ucp_get_nbx(origin.ep, buffer(&origin), sizes[i], remote, rkey, &defaults), "get");
        verify(buffer(&origin), sizes[i], "get");

        // A put behind a fence must not overtake the get.
        static const uint8_t zeros[8];
        size_t overwritten = sizes[i] < sizeof(zeros) ? sizes[i] : sizeof(zeros);
        prepare(buffer(&target), buffer(&origin), sizes[i]);
        ucs_status_ptr_t get = ucp_get_nbx(origin.ep, buffer(&origin), sizes[i], remote, rkey, &defaults);
        CHECK(ucp_worker_fence(origin.worker));
        finish(ucp_put_nbx(origin.ep, zeros, overwritten, remote, rkey, &defaults), "fenced put");
        finish(get, "get before a fence");
        flush();
        verify(buffer(&origin), sizes[i], "get before a fence");
        if (memcmp(buffer(&target), zeros, overwritten) != 0)
            FAIL("a put behind a fence was lost");
    }
}

static uint64_t apply(ucp_atomic_op_t op, uint64_t old, uint64_t operand, uint64_t replacement)
{
    switch (op) {
    case UCP_ATOMIC_OP_ADD: return old + operand;
    case UCP_ATOMIC_OP_AND: return old & operand;
    case UCP_ATOMIC_OP_OR: return old | operand;
    case UCP_ATOMIC_OP_XOR: return old ^ operand;
    case UCP_ATOMIC_OP_SWAP: return operand;
    default: return old == operand ? replacement : old;
    }
}

// check_atomic works on the low size bytes of its values, on a little-endian
// machine. No value reads the same in both byte orders, and the sum carries.
static void check_atomic(ucp_atomic_op_t op, size_t size, int fetch, uint64_t operand)
{
    const uint64_t old = 0x8192a3b4c5d6e7f8, replacement = 0x0a1b2c3d4e5f6071;
    const uint64_t mask = ~(uint64_t)0 >> (64 - 8 * size);
    uint64_t *word = (uint64_t *)(target.memory + 4096), reply = replacement;
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | (fetch ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0),
        .datatype = ucp_dt_make_contig(size),
        .reply_buffer = &reply,
    };
    *word = old;
    finish(ucp_atomic_op_nbx(origin.ep, op, &operand, 1, (uintptr_t)word, rkey, &param), "atomic");
    flush();
    uint64_t want = (old & ~mask) | (apply(op, old & mask, operand & mask, replacement) & mask);
    if (*word != want)
        FAIL("atomic %d of %zu bytes left %#" PRIx64 ", not %#" PRIx64, op, size, *word, want);
    if (fetch && (reply & mask) != (old & mask))
        FAIL("atomic %d of %zu bytes fetched %#" PRIx64 ", not %#" PRIx64, op, size, reply & mask, old & mask);
    checks++;
}

static void check_atomics(void)
{
    static const ucp_atomic_op_t arithmetic[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR};
    const uint64_t operand = 0xf00f1234fedc5678, equal = 0x8192a3b4c5d6e7f8;
    for (size_t size = 4; size <= 8; size += 4) {
        for (size_t i = 0; i < COUNT(arithmetic); i++) {
            check_atomic(arithmetic[i], size, 0, operand);
            check_atomic(arithmetic[i], size, 1, operand);
        }
        check_atomic(UCP_ATOMIC_OP_SWAP, size, 1, operand);
        check_atomic(UCP_ATOMIC_OP_CSWAP, size, 1, operand);
        check_atomic(UCP_ATOMIC_OP_CSWAP, size, 1, equal);
    }
}

static void close_side(struct side *side)
{
    CHECK(ucp_mem_unmap(side->context, side->registration));
    ucp_worker_destroy(side->worker);
    ucp_cleanup(side->context);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } suites[] = {{"am", check_active_messages}, {"tag", check_tags}, {"rma", check_puts_and_gets}, {"atomic", check_atomics}};

    setvbuf(stdout, NULL, _IOLBF, 0);
    open_side(&origin);
    open_side(&target);
    connect_side(&origin, &target);
    connect_side(&target, &origin);
    flush();
    exchange_key();
    for (int i = 1; i < argc; i++) {
        size_t s = 0;
        while (s < COUNT(suites) && strcmp(argv[i], suites[s].name) != 0)
            s++;
        if (s == COUNT(suites))
            FAIL("there are no checks named %s", argv[i]);
        checks = 0;
        suites[s].run();
        printf("%s: %u checks passed\n", argv[i], checks);
    }
    ucp_rkey_destroy(rkey);
    finish(ucp_ep_close_nbx(origin.ep, &defaults), "close");
    finish(ucp_ep_close_nbx(target.ep, &defaults), "close");
    close_side(&origin);
    close_side(&target);
    return 0;
}
