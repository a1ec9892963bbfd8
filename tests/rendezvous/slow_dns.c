/* Preloaded, this stands in for a resolver that is slow to name an address. It sends nothing.
 *
 * torch's store looks up a server in the thread that connects, and a client in its own thread.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

int getnameinfo(const struct sockaddr *address, socklen_t size, char *host, socklen_t host_size,
                char *service, socklen_t service_size, int flags) {
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    const char *delay = getenv(strstr(thread, "tcpstore") ? "SERVER_LOOKUP" : "CLIENT_LOOKUP");
    if (delay && !(flags & NI_NUMERICHOST)) usleep(atof(delay) * 1e6);
    __typeof__(getnameinfo) *real = dlsym(RTLD_NEXT, "getnameinfo");
    return real(address, size, host, host_size, service, service_size, flags | NI_NUMERICHOST);
}
