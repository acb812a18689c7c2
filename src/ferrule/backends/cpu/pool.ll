; The thread pool, and the driver that runs a program's launches on it. pool.py builds the records.
;
; A launch is n tasks. Each thread has a range of them, packed as (end << 32 | next) in one word, and
; claims from the front of its own range, then from the back of the others'. The caller works too, and
; waits only for tasks that someone has claimed, so a worker that is asleep or gone cannot hang it.
; A thread reads the job only after a claim, when the job cannot change until that task is counted.
; A mode is a value of the floating-point control register. Every task runs in that of its call.

%Pool = type { i64, [15 x i64],                 ; epoch: raised by each launch
               ptr, ptr, ptr, i64, [12 x i64],  ; the job: kernel, arguments, scratch, scratch per thread, mode
               i64, [15 x i64],                 ; tasks done
               i64, i64, ptr, ptr, [12 x i64],  ; threads, spins before sleep, acquire a lock, release a lock
               [0 x %Thread] }
%Thread = type { i64, [15 x i64],               ; its range of tasks
                 i64, ptr, [14 x i64] }         ; whether it is asleep, the lock that it sleeps on
%Call = type { ptr, ptr, ptr, ptr, i64,         ; pool, table of addresses, arguments, scratch, scratch per thread
               i64, i64, [0 x i64] }            ; number of launches, mode, and a %Launch for each
%Launch = type { ptr, i64, i64, i64,            ; kernel, tasks, whether to use the pool, number of arguments
                 [0 x [2 x i64]] }              ; each argument: an entry of the table, and what to add to it

define void @ferrule_run(ptr %call) nounwind {
entry:
  %pool = load ptr, ptr %call
  %table.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %table = load ptr, ptr %table.at
  %arguments.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %arguments = load ptr, ptr %arguments.at
  %scratch.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %scratch = load ptr, ptr %scratch.at
  %stride.at = getelementptr %Call, ptr %call, i64 0, i32 4
  %stride = load i64, ptr %stride.at
  %count.at = getelementptr %Call, ptr %call, i64 0, i32 5
  %count = load i64, ptr %count.at
  %mode.at = getelementptr %Call, ptr %call, i64 0, i32 6
  %mode = load i64, ptr %mode.at
  %callers.mode = call i64 @get_mode()
  call void @set_mode(i64 %mode)
  %first = getelementptr %Call, ptr %call, i64 0, i32 7
  br label %next
next:
  %left = phi i64 [%count, %entry], [%left.1, %finished]
  %launch = phi ptr [%first, %entry], [%following, %finished]
  %none = icmp eq i64 %left, 0
  br i1 %none, label %exit, label %begin
begin:
  %kernel = load ptr, ptr %launch
  %tasks.at = getelementptr %Launch, ptr %launch, i64 0, i32 1
  %tasks = load i64, ptr %tasks.at
  %shared.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %shared = load i64, ptr %shared.at
  %arity.at = getelementptr %Launch, ptr %launch, i64 0, i32 3
  %arity = load i64, ptr %arity.at
  br label %resolve
resolve:
  %i = phi i64 [0, %begin], [%i.1, %resolve]
  %entry.at = getelementptr %Launch, ptr %launch, i64 0, i32 4, i64 %i, i64 0
  %entry.number = load i64, ptr %entry.at
  %offset.at = getelementptr i64, ptr %entry.at, i64 1
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %table, i64 %entry.number
  %base = load i64, ptr %base.at
  %argument = add i64 %base, %offset
  %argument.at = getelementptr i64, ptr %arguments, i64 %i
  store i64 %argument, ptr %argument.at
  %i.1 = add i64 %i, 1
  %more = icmp slt i64 %i.1, %arity
  br i1 %more, label %resolve, label %dispatch
dispatch:
  %alone = icmp eq i64 %shared, 0
  br i1 %alone, label %serial, label %parallel
serial:
  %task = phi i64 [0, %dispatch], [%task.1, %serial]
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  %task.1 = add i64 %task, 1
  %again = icmp slt i64 %task.1, %tasks
  br i1 %again, label %serial, label %finished
parallel:
  %job.mode.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store i64 %mode, ptr %job.mode.at
  call void @share(ptr %pool, ptr %kernel, ptr %arguments, ptr %scratch, i64 %stride, i64 %tasks)
  br label %finished
finished:
  %following = getelementptr %Launch, ptr %launch, i64 0, i32 4, i64 %arity
  %left.1 = sub i64 %left, 1
  br label %next
exit:
  call void @set_mode(i64 %callers.mode)
  ret void
}

; Publish a job, wake the workers that sleep, work, and wait for the last task.
define internal void @share(ptr %pool, ptr %kernel, ptr %arguments, ptr %scratch, i64 %stride, i64 %tasks) nounwind {
entry:
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %kernel, ptr %kernel.at
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store ptr %arguments, ptr %arguments.at
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store ptr %scratch, ptr %scratch.at
  %stride.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store i64 %stride, ptr %stride.at
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  store atomic i64 0, ptr %done.at monotonic, align 8
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %threads = load i64, ptr %threads.at
  br label %deal
deal:
  %t = phi i64 [0, %entry], [%t.1, %deal]
  %start = phi i64 [0, %entry], [%end, %deal]
  %t.1 = add i64 %t, 1
  %scaled = mul i64 %tasks, %t.1
  %end = udiv i64 %scaled, %threads
  %high = shl i64 %end, 32
  %range = or i64 %high, %start
  %range.at = getelementptr %Pool, ptr %pool, i64 0, i32 14, i64 %t, i32 0
  store atomic i64 %range, ptr %range.at release, align 8
  %dealing = icmp slt i64 %t.1, %threads
  br i1 %dealing, label %deal, label %announce
announce:
  %old = atomicrmw add ptr %pool, i64 1 seq_cst
  br label %rouse
rouse:
  %w = phi i64 [1, %announce], [%w.1, %roused]
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 14, i64 %w, i32 2
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %is.asleep = icmp ne i64 %asleep, 0
  br i1 %is.asleep, label %claim.waking, label %roused
claim.waking:
  %was = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %was.asleep = icmp ne i64 %was, 0
  br i1 %was.asleep, label %wake, label %roused
wake:
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 14, i64 %w, i32 3
  %lock = load ptr, ptr %lock.at
  %release.at = getelementptr %Pool, ptr %pool, i64 0, i32 12
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %roused
roused:
  %w.1 = add i64 %w, 1
  %rousing = icmp slt i64 %w.1, %threads
  br i1 %rousing, label %rouse, label %work
work:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %done = load atomic i64, ptr %done.at acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %exit, label %idle
idle:
  PAUSE
  br label %wait
exit:
  ret void
}

; Run tasks until no range has any, then count them as done.
define internal void @drain(ptr %pool, i64 %self) nounwind {
entry:
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %threads = load i64, ptr %threads.at
  br label %look
look:
  %turn = phi i64 [0, %entry], [%turn, %claim], [%turn, %perform], [%turn.1, %move]
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.1, %perform], [%ran, %move]
  %ahead = add i64 %self, %turn
  %wrapped = sub i64 %ahead, %threads
  %inside = icmp slt i64 %ahead, %threads
  %owner = select i1 %inside, i64 %ahead, i64 %wrapped
  %range.at = getelementptr %Pool, ptr %pool, i64 0, i32 14, i64 %owner, i32 0
  %range = load atomic i64, ptr %range.at monotonic, align 8
  %front = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %any = icmp ult i64 %front, %end
  br i1 %any, label %claim, label %move
claim:
  %own = icmp eq i64 %turn, 0
  %change = select i1 %own, i64 1, i64 -4294967296
  %shorter = add i64 %range, %change
  %swap = cmpxchg ptr %range.at, i64 %range, i64 %shorter acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %end, 1
  %task = select i1 %own, i64 %front, i64 %back
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %arguments = load ptr, ptr %arguments.at
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %scratch = load ptr, ptr %scratch.at
  %stride.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %stride = load i64, ptr %stride.at
  %skip = mul i64 %stride, %self
  %mine = getelementptr i8, ptr %scratch, i64 %skip
  %first = icmp eq i64 %ran, 0
  br i1 %first, label %join, label %perform
join:
  %mode.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %mode = load i64, ptr %mode.at
  call void @set_mode(i64 %mode)
  br label %perform
perform:
  call void %kernel(ptr %arguments, i64 %task, ptr %mine)
  %ran.1 = add i64 %ran, 1
  br label %look
move:
  %turn.1 = add i64 %turn, 1
  %others = icmp slt i64 %turn.1, %threads
  br i1 %others, label %look, label %report
report:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %exit, label %count
count:
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %before = atomicrmw add ptr %done.at, i64 %ran release
  br label %exit
exit:
  ret void
}

; Spin until the epoch differs from %seen, at most %spins times. Returns the epoch.
define i64 @ferrule_spin(ptr %pool, i64 %seen, i64 %spins) nounwind {
entry:
  br label %look
look:
  %left = phi i64 [%spins, %entry], [%left.1, %idle]
  %epoch = load atomic i64, ptr %pool acquire, align 8
  %same = icmp eq i64 %epoch, %seen
  %patient = icmp sgt i64 %left, 0
  %stay = and i1 %same, %patient
  br i1 %stay, label %idle, label %exit
idle:
  PAUSE
  %left.1 = sub i64 %left, 1
  br label %look
exit:
  ret i64 %epoch
}

; A worker's whole life. It never returns, and never needs Python's global lock.
define void @ferrule_work(ptr %pool, i64 %self) nounwind {
entry:
  %spins.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %spins = load i64, ptr %spins.at
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 14, i64 %self, i32 2
  br label %spin
spin:
  %seen = phi i64 [0, %entry], [%epoch, %work], [%seen, %sleep], [%seen, %withdraw]
  %epoch = call i64 @ferrule_spin(ptr %pool, i64 %seen, i64 %spins)
  %quiet = icmp eq i64 %epoch, %seen
  br i1 %quiet, label %mark, label %work
work:
  call void @drain(ptr %pool, i64 %self)
  br label %spin
mark:
  ; The caller raises the epoch and then looks at the mark, so one of the two sees the other's write.
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %still = icmp eq i64 %latest, %seen
  br i1 %still, label %sleep, label %withdraw
withdraw:
  ; If the caller has taken the mark already, it releases the lock, which must then be acquired.
  %marked = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %taken = icmp eq i64 %marked, 0
  br i1 %taken, label %sleep, label %spin
sleep:
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 14, i64 %self, i32 3
  %lock = load ptr, ptr %lock.at
  %acquire.at = getelementptr %Pool, ptr %pool, i64 0, i32 11
  %acquire = load ptr, ptr %acquire.at
  %acquired = call i32 %acquire(ptr %lock, i32 1)
  br label %spin
}
