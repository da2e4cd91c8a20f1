// A network link for a kernel without netem. It copies IP packets between the tun devices of two network namespaces,
// with a delay, a rate, a queue of one round trip, and random loss. It prints a line when it is ready.
// Usage: link DEVICE NAMESPACE NAMESPACE ROUND_TRIP_MS MEGABITS LOSS OFFLOAD
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

// Each packet has the kernel's offload header in front, which passes through as it is.
enum { HEADER_BYTES = 10, MAX_PACKET_BYTES = 65536 + HEADER_BYTES };
// The link sleeps for at least this long, so that a fast one handles several packets each time it wakes.
static const double TICK_S = 250e-6;

struct packet {
  struct packet *next;
  double due_at;
  size_t length;
  char bytes[];
};

// One direction.
struct wire {
  int from, to;
  // When all that is queued will have passed the bottleneck.
  double free_at;
  struct packet *first, *last;
};

static double round_trip_s, bytes_per_s, loss;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static int attach(const char *device, const char *namespace, int offload) {
  int handle = open(namespace, O_RDONLY);
  if (handle < 0 || setns(handle, CLONE_NEWNET) < 0) err(1, "%s", namespace);
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  snprintf(request.ifr_name, IFNAMSIZ, "%s", device);
  int tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tun < 0 || ioctl(tun, TUNSETIFF, &request) < 0) err(1, "%s", device);
  if (ioctl(tun, TUNSETOFFLOAD, offload ? TUN_F_CSUM | TUN_F_TSO4 : 0) < 0) err(1, "offload");
  return tun;
}

static void take(struct wire *wire) {
  for (;;) {
    struct packet *packet = malloc(sizeof *packet + MAX_PACKET_BYTES);
    if (!packet) err(1, "malloc");
    ssize_t length = read(wire->from, packet->bytes, MAX_PACKET_BYTES);
    double time = now();
    if (length <= 0 || wire->free_at - time > round_trip_s || drand48() < loss) {
      free(packet);
      if (length <= 0) return;
      continue;
    }
    if (!(packet = realloc(packet, sizeof *packet + length))) err(1, "realloc");
    wire->free_at = (wire->free_at > time ? wire->free_at : time) + (length - HEADER_BYTES) / bytes_per_s;
    packet->next = NULL;
    packet->due_at = wire->free_at + round_trip_s / 2;
    packet->length = length;
    *(wire->first ? &wire->last->next : &wire->first) = packet;
    wire->last = packet;
  }
}

static void deliver(struct wire *wire) {
  double time = now();
  for (struct packet *packet; (packet = wire->first) && packet->due_at <= time; free(packet)) {
    wire->first = packet->next;
    if (write(wire->to, packet->bytes, packet->length) < 0) warn("a packet was lost");
  }
}

int main(int count, char **args) {
  if (count != 8) errx(2, "usage: link DEVICE NAMESPACE NAMESPACE ROUND_TRIP_MS MEGABITS LOSS OFFLOAD");
  round_trip_s = atof(args[4]) / 1e3;
  bytes_per_s = atof(args[5]) * 1e6 / 8;
  loss = atof(args[6]);
  srand48(time(NULL));
  // A real link does not wait for a free core. Without the right to this, it only has more jitter.
  setpriority(PRIO_PROCESS, 0, -10);

  int near = attach(args[1], args[2], atoi(args[7])), far = attach(args[1], args[3], atoi(args[7]));
  struct wire wires[] = {{.from = near, .to = far}, {.from = far, .to = near}};
  struct pollfd readable[] = {{.fd = near, .events = POLLIN}, {.fd = far, .events = POLLIN}};
  puts("ready");
  fflush(stdout);

  for (;;) {
    for (int side = 0; side < 2; side++) deliver(&wires[side]);
    for (int side = 0; side < 2; side++) take(&wires[side]);
    double wait_s = 0.5;
    for (int side = 0; side < 2; side++) {
      if (wires[side].first && wires[side].first->due_at - now() < wait_s) wait_s = wires[side].first->due_at - now();
    }
    if (wait_s <= TICK_S) nanosleep(&(struct timespec){.tv_nsec = TICK_S * 1e9}, NULL);
    else ppoll(readable, 2, &(struct timespec){.tv_nsec = wait_s * 1e9}, NULL);
  }
}
